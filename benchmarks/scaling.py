"""The CPU time that all front ends share, which bounds what more cores can give."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.server import Server

from . import load, servers
from .workloads import request, workload


def loop_seconds(process: psutil.Process) -> float:
    """Of its first thread, which runs the event loop."""
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


def run(server: Server, model: str, seconds: int, **more: str) -> int:
    """Returns the number of answers."""
    body, headers = request(model, "JSON", workload(model).inputs)
    url = f"{server.url}/v2/models/{model}/infer"
    return load.over_rest(url, [(body, headers | more)], 16, seconds).answers


def small_model(server: Server, seconds: int) -> None:
    """The supervisor's own requests would hide the shared part, so it gets none."""
    supervisor = psutil.Process(server.process.pid)
    (frontend,) = server.frontends()
    run(server, "digit", 1)
    body, headers = request("digit", "JSON", workload("digit").inputs)
    while not any(each.raddr for each in frontend.net_connections()):
        server.http.close()
        server.get("/v2/health/live")
    idle = loop_seconds(supervisor)
    count = 0
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        count += server.post("/v2/models/digit/infer", data=body, headers=headers).ok
    shared = loop_seconds(supervisor) - idle
    print(
        f"digit: {count} requests to the other front end cost the supervisor "
        f"{shared / seconds:.2%} of a core"
    )
    before = [loop_seconds(p) for p in (supervisor, frontend)]
    count = run(server, "digit", seconds, Connection="close")
    # Both serve equally many, so the difference is the supervisor's accepting.
    own, other = (
        loop_seconds(p) - b for p, b in zip((supervisor, frontend), before, strict=True)
    )
    print(f"digit: a new connection costs it {(own - other) / count * 1e3:.3f} ms")


def large_model(server: Server, seconds: int) -> None:
    (model,) = server.model_processes()
    run(server, "text", 1)
    before = loop_seconds(model), sum(model.cpu_times()[:2])
    count = run(server, "text", seconds)
    loop = loop_seconds(model) - before[0]
    whole = sum(model.cpu_times()[:2]) - before[1]
    print(
        f"text: the model's event loop takes {loop / count * 1e3:.2f} ms of a "
        f"request's {whole / count * 1e3:.2f} in its process"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=8)
    seconds = parser.parse_args().seconds
    for model, measure in (("digit", small_model), ("text", large_model)):
        with (
            tempfile.TemporaryDirectory() as root,
            servers.start_ours(Path(root), model) as server,
        ):
            measure(server.wait().wait_for_frontends(), seconds)


if __name__ == "__main__":
    main()
