"""Closed-loop load on loopback: `wrk` for REST, `h2load` for gRPC."""

import json
import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tests.support.server import Server

INFER = "/inference.GRPCInferenceService/ModelInfer"
_GRPC_CONNECTIONS = 4
# Calls for each caller in the short run that tells how many will fill the time.
_TRIAL_ROUNDS = 10
# What precedes each gRPC message: whether it is compressed, and its length.
_PREFIX = struct.Struct(">BI")
# A body and its headers.
Request = tuple[bytes, dict[str, str]]
# wrk has no room for its sockets if many files are left open.
_READ = """
local function read(path)
  local file = io.open(path, "rb")
  local body = file:read("*a")
  file:close()
  return body
end
"""
# A single request needs no Lua while the load runs.
_SAME = """
wrk.method, wrk.body = "POST", given[1][2]
for key, value in pairs(given[1][1]) do wrk.headers[key] = value end
"""
_IN_TURN = """
local turn = 0
function request()
  turn = turn % #given + 1
  return wrk.format("POST", nil, given[turn][1], given[turn][2])
end
"""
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
    # Further requests, which cost the server CPU time too.
    untimed: int = 0


def over_rest(
    url: str, requests: Sequence[Request], connections: int, seconds: int
) -> Load:
    """The requests are sent in turn, over and over."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.lua")
        lines = []
        for number, (body, headers) in enumerate(requests):
            (data := Path(folder, str(number))).write_bytes(body)
            table = ", ".join(
                f'["{key}"] = "{value}"' for key, value in headers.items()
            )
            lines.append(f'{{{{{table}}}, read("{data}")}},')
        script.write_text(
            "\n".join(
                [
                    _READ,
                    "given = {",
                    *lines,
                    "}",
                    _IN_TURN if lines[1:] else _SAME,
                    _REPORT,
                ]
            )
        )
        options = [f"-c{connections}", f"-d{seconds}s", "-t1", "--timeout=30s"]
        output = subprocess.check_output(
            ["wrk", *options, "-s", script, url], text=True
        )
    answers, micros, p50, p99, errors = json.loads(output.splitlines()[-1])
    if errors:
        raise RuntimeError(f"{errors} requests to {url} failed")
    return Load(answers, micros / 1e6, p50 / 1000, p99 / 1000)


def over_grpc(server: Server, message: bytes, callers: int, seconds: int) -> Load:
    """`callers` calls at a time, spread over up to four connections.

    The run has a number of calls, not a duration, because h2load would end that by
    dropping the calls in flight, and Triton can crash on this.
    """
    with server.channel() as channel:
        reply_bytes = _PREFIX.size + len(channel.unary_unary(INFER)(message))
    trial = _h2load(server, message, callers, _TRIAL_ROUNDS * callers, reply_bytes)
    calls = max(callers, round(seconds * trial.answers / trial.seconds))
    run = _h2load(server, message, callers, calls, reply_bytes)
    return replace(run, untimed=trial.answers + 1)


def _h2load(
    server: Server, message: bytes, callers: int, calls: int, reply_bytes: int
) -> Load:
    connections = min(callers, _GRPC_CONNECTIONS)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "message")
        log = Path(folder, "log")
        data.write_bytes(_PREFIX.pack(0, len(message)) + message)
        command = [
            *("h2load", f"-n{calls}", f"-c{connections}"),
            *(f"-m{callers // connections}", f"--data={data}", f"--log-file={log}"),
            *("-H", "content-type: application/grpc", "-H", "te: trailers"),
            f"http://{server.grpc_address}{INFER}",
        ]
        output = subprocess.check_output(command, text=True, timeout=120)
        starts, statuses, micros = np.loadtxt(log, ndmin=2).T
    # h2load sees only HTTP statuses, and a failed gRPC call has status 200 too. Such a
    # call has no message, so the bytes received show whether every call got a reply.
    received = int(re.search(r"\((\d+)\) data", output)[1])
    if np.count_nonzero(statuses == 200) != calls or received != calls * reply_bytes:
        raise RuntimeError(f"calls to {server.grpc_address} failed:\n{output}")
    p50, p99 = np.percentile(micros, [50, 99]) / 1000
    return Load(calls, ((starts + micros).max() - starts.min()) / 1e6, p50, p99)
