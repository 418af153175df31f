"""Keeps the other front ends running, and makes one server of them all."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import math
import socket
import time
from collections.abc import Callable, Iterable, Mapping

from ..backends.remote.server import ModelServer
from ..core.errors import LoadError, RequestError, Unavailable
from ..core.logs import logger, printable
from ..core.messages import Placement
from ..ipc.restart import MAX_DELAY_SECONDS, keep_running
from ..serving.metrics import metrics
from ..serving.shared_counters import FixedCounter, SharedCounter, counter_table
from ..transports.context import ServerContext
from ..transports.http.routes import CODECS
from ..transports.server.server import AsgiServer
from .messages import FrontEndSettings, Port, Report, Routes
from .process import FrontEndProcess
from .publishing import PublishedModel

# A large model's runs take several times the CPU that its front end does. More front
# ends than it needs would only split its callers' batches.
_CPUS_PER_FRONTEND = 4
_REPORT_SECONDS = 1
# A front end that is this late with a report gets no connections, and is then killed.
_SILENT_SECONDS = 2
_HUNG_SECONDS = 30
_START_SECONDS = 120


class FrontEnds:
    """Starts and supervises the other front ends, on the event loop.

    By default, most of the `count` front ends start only once a small model is loaded.
    With `is_chosen`, the user has set the count, and all start at once. `addresses`
    yields each name and version that the directory may know. `is_taken` is the
    dispatcher's function of that name.
    """

    def __init__(
        self,
        count: int,
        is_chosen: bool,
        setup: FrontEndSettings,
        context: ServerContext,
        servers: Mapping[Port, AsgiServer],
        addresses: Callable[[], Iterable[tuple[str, str | None]]],
        is_taken: Callable[[str], bool],
    ) -> None:
        self._setup = setup
        self._context = context
        self._addresses = addresses
        self._is_taken = is_taken
        self._apps = {port: server.app for port, server in servers.items()}
        self._models = ModelServer()
        self._changes = SharedCounter(FixedCounter.CHANGES)
        self._published: dict[int, PublishedModel] = {}
        self._numbers = itertools.count()
        self._front_ends: dict[int, FrontEndProcess] = {}
        self._is_update_due = False
        self._max_count = count
        self._min_count = count if is_chosen else math.ceil(count / _CPUS_PER_FRONTEND)
        self._servers = servers
        self._turns = dict.fromkeys(servers, 0)
        self._supervisors: list[asyncio.Task[None]] = []
        metrics().refresh = self._refresh
        self._update()

    def on_change(self) -> None:
        """Call this at once whenever the directory's answers change."""
        self._changes.add(1)
        if not self._is_update_due:
            self._is_update_due = True
            asyncio.get_running_loop().call_soon(self._update)

    async def drain(self, grace: float) -> None:
        """Returns once they have answered their requests in flight."""
        self.on_change()
        await self._call_all("drain", grace)

    async def stop(self, grace: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._call_all("stop", grace), grace)
        for keeper in self._supervisors:
            keeper.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    def announce_fallback(self, number: int, placement: Placement) -> None:
        for front_end in self._front_ends.values():
            front_end.peer.notify("note_fallback", number, placement)

    async def withdraw(self, published: PublishedModel) -> None:
        """Returns once no front end has a request for the version."""

        async def release(front_end: FrontEndProcess) -> None:
            with contextlib.suppress(RequestError):
                self._merge(await front_end.peer.call("release", published.number))
            front_end.known.remove(published.number)

        self._changes.add(1)
        self._update()
        knowing = (m for m in self._front_ends.values() if published.number in m.known)
        await asyncio.gather(*map(release, knowing))
        del self._published[published.number], self._models.backends[published.number]
        published.handle.watcher = None

    def _grow(self) -> None:
        has_small = any(published.is_small for published in self._published.values())
        count = self._max_count if has_small else self._min_count
        started = len(self._supervisors)
        if count <= 1 + started or self._context.draining:
            return
        if not started:
            for port, server in self._servers.items():
                server.share(functools.partial(self._hand_over, port))
        for index in range(1 + started, count):
            supervising = keep_running(
                functools.partial(self._run_and_report, index),
                lambda: not self._context.draining,
            )
            self._supervisors.append(
                asyncio.create_task(supervising, context=contextvars.Context())
            )
        logger.info("%d front ends share the REST and gRPC ports", count)

    def _hand_over(self, port: Port, accepted: socket.socket) -> bool:
        turn = (self._turns[port] + 1) % (1 + len(self._supervisors))
        self._turns[port] = turn
        front_end = None if self._context.draining else self._front_ends.get(turn)
        return front_end is not None and front_end.take_connection(port, accepted)

    async def _call_all(self, method: str, grace: float) -> None:
        calls = (
            front_end.peer.call(method, grace)
            for front_end in self._front_ends.values()
        )
        await asyncio.gather(*calls, return_exceptions=True)

    def _update(self) -> None:
        self._is_update_due = False
        context = self._context
        routes = Routes(
            # While the server drains, every request comes here to be refused.
            -1 if context.draining else self._changes.total(),
            {address: self._look_up(*address) for address in self._addresses()},
            context.models.names(),
            frozenset(filter(self._is_taken, CODECS)),
            context.models.loading(),
        )
        for front_end in self._front_ends.values():
            front_end.update(routes)
        self._grow()

    def _look_up(self, name: str, version: str | None) -> int | RequestError | None:
        try:
            handle = self._context.models.handle_for(name, version)
        except RequestError as error:
            return error
        if handle is None:
            return None
        if not isinstance(published := handle.watcher, PublishedModel):
            number = next(self._numbers)
            headers = self._context.event_headers(name)
            published = PublishedModel(number, handle, headers, self)
            self._published[number] = published
            self._models.backends[number] = published.backend
        return published.number

    async def _run_and_report(self, index: int) -> bool:
        """Returns whether the front end had run for a good while before its loss."""
        started = time.monotonic()
        try:
            cause = await self._run_process(index)
        except LoadError as error:
            cause = f"did not start: {error}"
        logger.error("front end %d %s. It is restarted", index, printable(cause))
        metrics().frontend_restarts += 1
        return time.monotonic() - started >= MAX_DELAY_SECONDS

    async def _run_process(self, index: int) -> str:
        """Returns how the front end was lost."""
        front_end = FrontEndProcess(self._apps, self._published)
        ends = [
            asyncio.create_task(front_end.wait_for_loss()),
            asyncio.create_task(self._start_and_monitor(index, front_end)),
        ]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for end in ends:
                end.cancel()
            self._front_ends.pop(index, None)
            metrics().frontends = 1 + len(self._front_ends)
            await front_end.kill()
            counter_table().clear(index)

    async def _start_and_monitor(self, index: int, front_end: FrontEndProcess) -> str:
        """Returns only if the front end fails without its process ending."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                await front_end.start(index, self._setup, self._models)
            self._front_ends[index] = front_end
            self._update()
            metrics().frontends = 1 + len(self._front_ends)
            while True:
                await asyncio.sleep(_REPORT_SECONDS)
                async with asyncio.timeout(_HUNG_SECONDS):
                    await self._collect(front_end)
        except TimeoutError:
            return "did not respond, and was killed"
        except (RequestError, OSError) as error:
            return f"failed: {error}"

    async def _refresh(self) -> None:
        front_ends = (each for each in self._front_ends.values() if each.is_responsive)
        if collecting := [asyncio.create_task(self._collect(m)) for m in front_ends]:
            await asyncio.wait(collecting, timeout=_SILENT_SECONDS)

    async def _collect(self, front_end: FrontEndProcess) -> None:
        silence = asyncio.get_running_loop().call_later(
            _SILENT_SECONDS, setattr, front_end, "is_responsive", False
        )
        try:
            with contextlib.suppress(Unavailable):  # Its loss is noticed elsewhere.
                self._merge(await front_end.peer.call("report"))
                front_end.is_responsive = True
        finally:
            silence.cancel()

    def _merge(self, report: Report) -> None:
        for number, increase in report.versions.items():
            if published := self._published.get(number):
                published.handle.metrics.merge(increase)
        metrics().unrouted_refusals.update(report.unrouted_refusals)
        for key, times in report.requests.items():
            self._context.metrics.record(key, *times)
