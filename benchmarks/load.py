"""Closed-loop load on loopback: `wrk` for REST, Python threads for gRPC."""

import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.server import Server

INFER = "/inference.GRPCInferenceService/ModelInfer"
_REPORT = """
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n[%d, %d, %d, %d, %d]", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99),
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass
class Load:
    answers: int
    seconds: float
    p50_ms: float
    p99_ms: float


def over_rest(
    url: str, body: bytes, headers: dict[str, str], connections: int, seconds: int
) -> Load:
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "body"), Path(folder, "script.lua")
        data.write_bytes(body)
        lines = [
            'wrk.method = "POST"',
            f'wrk.body = io.open("{data}", "rb"):read("*a")',
        ]
        lines += [f'wrk.headers["{key}"] = "{value}"' for key, value in headers.items()]
        script.write_text("\n".join(lines) + _REPORT)
        options = [f"-c{connections}", f"-d{seconds}s", "-t1", "--timeout=30s"]
        output = subprocess.check_output(
            ["wrk", *options, "-s", script, url], text=True
        )
    answers, micros, p50, p99, errors = json.loads(output.splitlines()[-1])
    if errors:
        raise RuntimeError(f"{errors} requests to {url} failed")
    return Load(answers, micros / 1e6, p50 / 1000, p99 / 1000)


def over_grpc(server: Server, message: bytes, connections: int, seconds: int) -> Load:
    def caller(_: int) -> list[float]:
        times = []
        while (before := time.perf_counter()) < started + seconds:
            call(message)
            times.append(time.perf_counter() - before)
        return times

    with server.channel() as channel, ThreadPoolExecutor(connections) as pool:
        call, started = channel.unary_unary(INFER), time.perf_counter()
        times = np.concatenate(list(pool.map(caller, range(connections))))
    p50, p99 = np.percentile(times, [50, 99]) * 1000
    return Load(len(times), time.perf_counter() - started, p50, p99)
