"""The text model at ten times its capacity, with a quiet model and probes beside it."""

import asyncio
import math
import re
import resource
import statistics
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

ROUNDS = 5
SECONDS = 6
MAX_QUEUE = 32
# Ten times what the model can hold, and enough never to run short at a fixed rate.
EAGER = 340
PLENTY = 3000


class Connection(asyncio.Protocol):
    """Counts each reply's status, and then offers itself for the next request."""

    def __init__(self, idle: list["Connection"], statuses: Counter[int]) -> None:
        self._idle = idle
        self._statuses = statuses
        self._data = b""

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


async def offer(
    server: Server, body: bytes, rate: float, connections: int
) -> Counter[int]:
    """Send at `rate`, as far as there are idle connections."""
    head = (
        b"POST /v2/models/text/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    )
    message = head % len(body) + body
    idle = []
    statuses = Counter()
    for _ in range(connections):
        await asyncio.get_running_loop().create_connection(
            lambda: Connection(idle, statuses), "127.0.0.1", server.port
        )
    started = time.monotonic()
    sent = 0
    while (elapsed := time.monotonic() - started) < SECONDS:
        while idle and sent < elapsed * rate:
            idle.pop(0).transport.write(message)
            sent += 1
        await asyncio.sleep(0.01)
    counted = statuses.copy()
    await asyncio.sleep(1)
    for connection in list(idle):
        connection.transport.close()
    return counted


def observe(server: Server) -> tuple[float, float, list[int]]:
    """The slowest liveness probe and quiet request, in ms, and memory in MB."""
    processes = [psutil.Process(server.process.pid), *server.model_processes()]
    live = 0.0
    quiet = 0.0
    memory = []
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        time.sleep(0.25)
        live = max(live, server.get("/v2/health/live").elapsed.total_seconds())
        reply = server.post("/v2/models/quiet/generate", json={"x": 1})
        reply.raise_for_status()
        quiet = max(quiet, reply.elapsed.total_seconds())
        memory.append(sum(each.memory_info().rss for each in processes) // 10**6)
    return live * 1000, quiet * 1000, memory


async def measure(
    server: Server,
    body: bytes,
    headers: dict[str, str],
    factor: float,
    connections: int,
) -> tuple[float, float, float, float, int]:
    """One round: the peak rate, and at once a flood that is measured against it."""
    await asyncio.sleep(1)
    url = f"{server.url}/v2/models/text/infer"
    run = load.over_rest(url, body, headers, MAX_QUEUE, SECONDS // 2)
    peak = run.answers / run.seconds
    await asyncio.sleep(0.5)  # The requests that wrk left behind are still running.
    statuses, (live, quiet, memory) = await asyncio.gather(
        offer(server, body, factor * peak, connections),
        asyncio.to_thread(observe, server),
    )
    if statuses.keys() - {200, 429}:
        raise RuntimeError(f"unexpected replies: {statuses}")
    at_peak = SECONDS * peak
    return statuses.total() / at_peak, statuses[200] / at_peak, live, quiet, max(memory)


async def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(most_files, 2 * PLENTY), most_files)
    )
    body, headers = request("text", "JSON", workload("text").inputs)
    print(
        "| Load | Offered | Answered | Slowest liveness | Slowest quiet | Memory MB |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as root:
        graphs.save(Path(root, "quiet"), graphs.adder(1))
        with servers.start_ours(Path(root), "text", max_queue=MAX_QUEUE) as server:
            server.wait()
            for title, factor, connections in [
                (f"{EAGER} clients that retry at once", math.inf, EAGER),
                ("a fixed rate", 10, PLENTY),
            ]:
                rounds = [
                    await measure(server, body, headers, factor, connections)
                    for _ in range(ROUNDS)
                ]
                offered, answered, live, quiet, memory = zip(*rounds, strict=True)
                print(
                    f"| {title} | {statistics.median(offered):.1f}x "
                    f"| {statistics.median(answered):.0%} | {max(live):.0f} ms "
                    f"| {max(quiet):.0f} ms | {memory[1]} to {memory[-1]} |"
                )


if __name__ == "__main__":
    uvloop.run(main())
