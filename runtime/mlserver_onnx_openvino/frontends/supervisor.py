"""Keeps the further front ends running, and makes one server of them all."""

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
from ..ipc.restart import LONGEST_DELAY_SECONDS, keep_running
from ..serving.metrics import metrics
from ..serving.tallies import Fixed, Tally, table
from ..transports.context import ServerContext
from ..transports.http.routes import CODECS
from ..transports.server.server import AsgiServer
from .member import Member
from .messages import Port, Report, Routes, Setup
from .offers import Offered

# A large model's runs take several times the CPU that its front end does. More front
# ends than that needs would only split its callers' batches.
_CPUS_A_FRONTEND = 4
_REPORT_SECONDS = 1
# A front end that is this late with a report gets no connections, and is then killed.
_SILENT_SECONDS = 2
_HUNG_SECONDS = 30
_START_SECONDS = 120


class FrontEnds:
    """Starts the further front ends when it is made. All is on the event loop.

    Unless `count` `is_chosen`, some of them wait for a small model. `addresses` gives
    each name and version that the directory may know, and `is_taken`
    is the dispatcher's.
    """

    def __init__(
        self,
        count: int,
        is_chosen: bool,
        setup: Setup,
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
        self._changes = Tally(Fixed.CHANGES)
        self._offered: dict[int, Offered] = {}
        self._numbers = itertools.count()
        self._members: dict[int, Member] = {}
        self._is_update_due = False
        self._most = count
        self._least = count if is_chosen else math.ceil(count / _CPUS_A_FRONTEND)
        self._servers = servers
        self._turns = dict.fromkeys(servers, 0)
        self._keepers: list[asyncio.Task[None]] = []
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
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def announce_fallback(self, number: int, placement: Placement) -> None:
        for member in self._members.values():
            member.peer.notify("note_fallback", number, placement)

    async def withdraw(self, offered: Offered) -> None:
        """Returns once no front end has a request for the version."""

        async def release(member: Member) -> None:
            with contextlib.suppress(RequestError):
                self._merge(await member.peer.call("release", offered.number))
            member.known.remove(offered.number)

        self._changes.add(1)
        self._update()
        knowing = (m for m in self._members.values() if offered.number in m.known)
        await asyncio.gather(*map(release, knowing))
        del self._offered[offered.number], self._models.backends[offered.number]
        offered.handle.watcher = None

    def _grow(self) -> None:
        has_small = any(offered.is_small for offered in self._offered.values())
        count = self._most if has_small else self._least
        started = len(self._keepers)
        if count <= 1 + started or self._context.draining:
            return
        for port, server in self._servers.items() if not started else ():
            server.share(functools.partial(self._give_away, port))
        for index in range(1 + started, count):
            keeping = keep_running(
                functools.partial(self._run_and_report, index),
                lambda: not self._context.draining,
            )
            self._keepers.append(
                asyncio.create_task(keeping, context=contextvars.Context())
            )
        logger.info("%d front ends share the REST and gRPC ports", count)

    def _give_away(self, port: Port, accepted: socket.socket) -> bool:
        turn = self._turns[port] = (self._turns[port] + 1) % (1 + len(self._keepers))
        member = None if self._context.draining else self._members.get(turn)
        return member is not None and member.take_connection(port, accepted)

    async def _call_all(self, method: str, grace: float) -> None:
        calls = (member.peer.call(method, grace) for member in self._members.values())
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
        for member in self._members.values():
            member.update(routes)
        self._grow()

    def _look_up(self, name: str, version: str | None) -> int | RequestError | None:
        try:
            handle = self._context.models.handle_for(name, version)
        except RequestError as error:
            return error
        if handle is None:
            return None
        if not isinstance(offered := handle.watcher, Offered):
            number = next(self._numbers)
            headers = self._context.event_headers(name)
            offered = self._offered[number] = Offered(number, handle, headers, self)
            self._models.backends[number] = offered.backend
        return offered.number

    async def _run_and_report(self, index: int) -> bool:
        """Returns whether the front end had run for a good while before its loss."""
        started = time.monotonic()
        try:
            cause = await self._run_process(index)
        except LoadError as error:
            cause = f"did not start: {error}"
        logger.error("front end %d %s. It is restarted", index, printable(cause))
        metrics().frontend_restarts += 1
        return time.monotonic() - started >= LONGEST_DELAY_SECONDS

    async def _run_process(self, index: int) -> str:
        """Returns how the front end was lost."""
        member = Member(self._apps, self._offered)
        ends = [
            asyncio.create_task(member.wait_for_loss()),
            asyncio.create_task(self._attend(index, member)),
        ]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for end in ends:
                end.cancel()
            self._members.pop(index, None)
            metrics().frontends = 1 + len(self._members)
            await member.kill()
            table().clear(index)

    async def _attend(self, index: int, member: Member) -> str:
        """Returns only if the front end fails without its process ending."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                await member.start(index, self._setup, self._models)
            self._members[index] = member
            self._update()
            metrics().frontends = 1 + len(self._members)
            while True:
                await asyncio.sleep(_REPORT_SECONDS)
                async with asyncio.timeout(_HUNG_SECONDS):
                    await self._collect(member)
        except TimeoutError:
            return "did not respond, and was killed"
        except (RequestError, OSError) as error:
            return f"failed: {error}"

    async def _refresh(self) -> None:
        members = (each for each in self._members.values() if each.is_responsive)
        if collecting := [asyncio.create_task(self._collect(m)) for m in members]:
            await asyncio.wait(collecting, timeout=_SILENT_SECONDS)

    async def _collect(self, member: Member) -> None:
        silence = asyncio.get_running_loop().call_later(
            _SILENT_SECONDS, setattr, member, "is_responsive", False
        )
        try:
            with contextlib.suppress(Unavailable):  # Its loss is noticed elsewhere.
                self._merge(await member.peer.call("report"))
                member.is_responsive = True
        finally:
            silence.cancel()

    def _merge(self, report: Report) -> None:
        for number, increase in report.versions.items():
            if offered := self._offered.get(number):
                offered.handle.metrics.merge(increase)
        metrics().unrouted_refusals.update(report.unrouted_refusals)
        for key, times in report.requests.items():
            self._context.metrics.record(key, *times)
