"""This runtime beside stock MLServer and, if given, Triton, in interleaved rounds."""

import argparse
import contextlib
import re
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from mlserver.grpc import dataplane_pb2 as pb

from tests.support import v2
from tests.support.server import Server

from . import codec, load, report, servers
from .workloads import ROWS, Row, request, workload


def processes(server: Server) -> list[psutil.Process]:
    main = psutil.Process(server.process.pid)
    return [main, *main.children(recursive=True)]


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes(server))


def check_answer(server: Server, row: Row) -> None:
    """Speed counts only if the answer is the CPU provider's."""
    work = workload(row.model)
    body, headers = request(row.model, row.encoding, work.inputs)
    if row.encoding == "gRPC":
        with server.channel() as channel:
            reply = channel.unary_unary(load.INFER)(body)
        outputs = v2.grpc_read(pb.ModelInferResponse.FromString(reply))
    else:
        server.http.close()  # The server may be about to close an idle connection.
        path = f"/v2/models/{row.model}/infer"
        outputs = v2.read(server.post(path, data=body, headers=headers))
    session = onnxruntime.InferenceSession(
        work.onnx, providers=["CPUExecutionProvider"]
    )
    expected = session.run(None, work.inputs)[0]
    np.testing.assert_allclose(next(iter(outputs.values())), expected, atol=1e-3)


def measure(server: Server, row: Row, seconds: int) -> dict[str, float]:
    body, headers = request(row.model, row.encoding, workload(row.model).inputs)
    before = cpu_seconds(server)
    if row.encoding == "gRPC":
        result = load.over_grpc(server, body, row.connections, seconds)
    else:
        url = f"{server.url}/v2/models/{row.model}/infer"
        result = load.over_rest(url, [(body, headers)], row.connections, seconds)
    figures = {
        "rate": result.answers / result.seconds,
        "p50": result.p50_ms,
        "p99": result.p99_ms,
        "cpu": (cpu_seconds(server) - before)
        / (result.answers + result.untimed)
        * 1000,
        "memory": sum(p.memory_full_info().pss for p in processes(server)) / 1e6,
        "frontend": max(
            (p.memory_full_info().uss for p in server.frontends()), default=0
        )
        / 1e6,
    }
    check_answer(server, row)  # This also waits out the requests that wrk left behind.
    return figures


def run_model(rows: list[Row], options: argparse.Namespace) -> report.Results:
    model = rows[0].model
    rounds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        enter = stack.enter_context
        peers = {
            "ours": enter(servers.start_ours(root / "ours", model)),
            "stock": enter(servers.start_stock(root / "stock", model)),
        }
        if before := options.before and options.before.absolute():
            peers["before"] = enter(servers.start_ours(root / "before", model, before))
        if options.triton:
            peers["Triton"] = enter(
                servers.start_triton(root / "triton", model, options.triton.absolute())
            )
        for server in peers.values():
            server.wait(f"/v2/models/{model}/ready")
        peers["ours"].wait().wait_for_frontends()
        for row in rows:
            print(f"measuring {row}", flush=True)
            names = [name for name in peers if row.encoding not in servers.LACKS[name]]
            for name in names:
                check_answer(peers[name], row)
                measure(peers[name], row, 1)
            for _ in range(options.rounds):
                names = [*names[1:], names[0]]
                for name in names:
                    rounds[row, name].append(measure(peers[name], row, options.seconds))
    results: report.Results = defaultdict(dict)
    for (row, name), found in rounds.items():
        results[str(row)][name] = {
            key: statistics.median(figures[key] for figures in found)
            for key in found[0]
        }
        # Ours over this peer's, within each round: the machine's drift cancels there.
        pairs = list(zip(rounds[row, "ours"], found, strict=True))
        for key in ("rate", "p50"):
            ratio = statistics.median(ours[key] / theirs[key] for ours, theirs in pairs)
            results[str(row)][name][f"{key} ratio"] = ratio
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", type=Path, help="a venv with nvidia-pytriton")
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=int, default=1, help="of each measurement")
    parser.add_argument("--before", type=Path, help="a checkout of an earlier commit")
    parser.add_argument("--chart", type=Path, help="where to write an SVG chart")
    options = parser.parse_args()
    for tool, package in [("wrk", "wrk"), ("h2load", "nghttp2-client")]:
        if not shutil.which(tool):
            parser.error(f"the load generator {tool} is missing: apt install {package}")
    rows = [row for row in ROWS if re.search(options.only, str(row))]
    results: report.Results = {}
    for model in dict.fromkeys(row.model for row in rows):
        results |= run_model([row for row in rows if row.model == model], options)
    print(report.ratios(results), report.details(results), codec.table(), sep="\n\n")
    print("\n" + report.floors(results))
    if options.chart:
        options.chart.write_text(report.chart(results))


if __name__ == "__main__":
    main()
