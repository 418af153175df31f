"""Size, time and peak memory of each encoding, for one photo and for ten."""

import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.server import Server

from . import load, servers
from .workloads import photo, request


def resident(server: Server, field: str) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


def measure(encoding: str, photos: int) -> str:
    # Shifted, so that the copies do not compress as one.
    batch = np.concatenate([np.roll(photo(), 17 * n, 3) for n in range(photos)])
    body, headers = request("photo", encoding, {"x": batch})
    with (
        tempfile.TemporaryDirectory() as root,
        servers.start_ours(Path(root), "photo") as server,
        server.wait().channel() as channel,
    ):
        Path(f"/proc/{server.process.pid}/clear_refs").write_text(
            "5"
        )  # Resets the peak.
        before = resident(server, "VmRSS")
        times = []
        for _ in range(15):
            started = time.perf_counter()
            if encoding == "gRPC":
                channel.unary_unary(load.INFER)(body)
            else:
                path = "/v2/models/photo/infer"
                server.post(path, data=body, headers=headers).raise_for_status()
            times.append(time.perf_counter() - started)
        peak = resident(server, "VmHWM") - before
    return (
        f"| {encoding} | {photos} | {len(body) / 1e6:.2f} | "
        f"{statistics.median(times) * 1000:.1f} | {peak / 1e6:.0f} |"
    )


if __name__ == "__main__":
    print("| Encoding | Photos | Body MB | Round trip ms | Peak memory MB |")
    print("|---|--:|--:|--:|--:|")
    for name in ("binary", "gRPC", "np_gzip", "JSON"):
        for count in (1, 10):
            print(measure(name, count), flush=True)
