"""The text model at ten times its capacity, with a quiet model and probes beside it."""

import asyncio
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import uvloop

from tests.support import graphs
from tests.support.server import Server

from . import load, servers
from .workloads import request, workload

SECONDS = 20
MAX_QUEUE = 128
MOST_CONNECTIONS = 512


class Connection(asyncio.Protocol):
    """Counts each reply's status, and then offers itself for the next request."""

    def __init__(self, idle: list["Connection"], statuses: Counter[int]) -> None:
        self._idle, self._statuses, self._data = idle, statuses, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._idle.append(self)

    def connection_lost(self, error: Exception | None) -> None:
        if self in self._idle:
            self._idle.remove(self)

    def data_received(self, data: bytes) -> None:
        self._data += data
        head, found, body = self._data.partition(b"\r\n\r\n")
        if found and len(body) == int(re.search(rb"content-length: (\d+)", head)[1]):
            self._statuses[int(head[9:12])] += 1
            self._data = b""
            self._idle.append(self)


async def offer(server: Server, body: bytes, rate: float) -> Counter[int]:
    """Send at `rate`, whether or not replies keep up."""
    head = (
        b"POST /v2/models/text/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    )
    message, idle, statuses = head % len(body) + body, [], Counter()
    for _ in range(MOST_CONNECTIONS):
        await asyncio.get_running_loop().create_connection(
            lambda: Connection(idle, statuses), "127.0.0.1", server.port
        )
    started, sent = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < SECONDS:
        while idle and sent < elapsed * rate:
            idle.pop(0).transport.write(message)
            sent += 1
        await asyncio.sleep(0.01)
    return statuses.copy()


def observe(server: Server) -> tuple[float, float, list[int]]:
    """The slowest liveness probe and quiet request, in ms, and memory in MB."""
    live, quiet, memory, end = 0.0, 0.0, [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        time.sleep(0.25)
        live = max(live, server.get("/v2/health/live").elapsed.total_seconds())
        reply = server.post("/v2/models/quiet/generate", json={"x": 1})
        reply.raise_for_status()
        quiet = max(quiet, reply.elapsed.total_seconds())
        memory.append(psutil.Process(server.process.pid).memory_info().rss // 10**6)
    return live * 1000, quiet * 1000, memory


async def main() -> None:
    body, headers = request("text", "JSON", workload("text").inputs)
    with tempfile.TemporaryDirectory() as root:
        graphs.save(Path(root, "quiet"), graphs.adder(1))
        with servers.start_ours(Path(root), "text", max_queue=MAX_QUEUE) as server:
            url = f"{server.wait().url}/v2/models/text/infer"
            runs = [load.over_rest(url, body, headers, n, 5) for n in (16, 64)]
            peak = max(run.answers / run.seconds for run in runs)
            statuses, (live, quiet, memory) = await asyncio.gather(
                offer(server, body, 10 * peak), asyncio.to_thread(observe, server)
            )
    answered = statuses[200] / SECONDS
    print(
        f"peak: {peak:.0f}/s; offered: {statuses.total() / SECONDS / peak:.1f} times that"
    )
    print(f"answered: {answered:.0f}/s, {answered / peak:.0%} of the peak")
    print(f"statuses: {dict(statuses)}")
    print(
        f"slowest liveness probe: {live:.0f} ms; slowest quiet request: {quiet:.0f} ms"
    )
    print("memory, MB:", *memory[:: len(memory) // 5])


if __name__ == "__main__":
    uvloop.run(main())
