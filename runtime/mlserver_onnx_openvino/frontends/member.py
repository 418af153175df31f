"""The supervisor's side of one further front end, from its start to its loss."""

import itertools
import socket
import time
from collections.abc import Mapping

from starlette.types import ASGIApp, Message, Scope

from ..backends.remote.backend import RemoteBackend
from ..backends.remote.client import Blame, ModelClient
from ..backends.remote.server import ModelServer
from ..backends.spec import ModelSpec
from ..core.errors import Unavailable
from ..core.messages import Placement
from ..core.processes import describe_exit
from ..ipc.log_relay import write_record
from ..ipc.peer import Peer
from ..ipc.process import ChildProcess
from ..serving.tallies import table
from . import relay
from .messages import Port, Routes, Setup
from .offers import Offered

# A front end that waits this long for a model's process asks again.
_CONNECT_SECONDS = 60


class Member:
    """It starts its process at once. The front end calls `log` and what follows."""

    def __init__(
        self, apps: Mapping[Port, ASGIApp], offered: Mapping[int, Offered]
    ) -> None:
        self._apps = apps
        self._offered = offered
        self._process = ChildProcess(str(__package__), table().descriptor)
        self.peer = Peer(self)
        self._tags = itertools.count(len(Port))
        # The numbers of the offers that it has a handle for.
        self.known: set[int] = set()
        # The supervisor's own link to each process that the front end has one to.
        self._links: dict[int, ModelClient] = {}
        self.is_responsive = True

    async def start(self, index: int, setup: Setup, models: ModelServer) -> None:
        await self.peer.open(self._process.socket)
        near, tag = self._new_link()
        models.accept(near)
        shared = table().width, index, table().descriptor
        await self.peer.call("start", setup, shared, tag)

    def take_connection(self, port: Port, accepted: socket.socket) -> bool:
        return self.is_responsive and self._process.handover.send(port, accepted)

    def update(self, routes: Routes) -> None:
        numbers = {n for n in routes.found.values() if isinstance(n, int)} - self.known
        self.known |= numbers
        self.peer.notify("update", routes, [self._offered[n].offer for n in numbers])

    async def wait_for_loss(self) -> str:
        await self.peer.closed.wait()
        code = await self._process.exit_code()
        return "closed its connection" if code is None else describe_exit(code)

    async def kill(self) -> None:
        self.peer.close(Unavailable("a front end was lost"))
        await self._process.kill()

    def _new_link(self) -> tuple[socket.socket, int]:
        """One end of a new connection, and the tag under which it has the other."""
        near, far = socket.socketpair()
        if not self._process.handover.send(tag := next(self._tags), far):
            near.close()
            far.close()
            raise Unavailable("the front end takes no connection")
        return near, tag

    log = staticmethod(write_record)

    async def answer(
        self, port: Port, number: int, scope: Scope, unread: list[Message]
    ) -> None:
        await relay.answer(self._apps[port], self.peer, number, scope, unread)

    async def spec_of(self, number: int) -> ModelSpec:
        return await self._offered[number].spec_of_a_copy()

    async def connect(self, number: int) -> int:
        """Links the front end to the model's process, once that is up."""
        backend = self._offered[number].backend
        assert isinstance(backend, RemoteBackend)
        link, _ = await backend.route(time.monotonic() + _CONNECT_SECONDS)
        near, tag = self._new_link()
        # If the process has just been lost, this closes the link, and says so next.
        with near:
            link.handover.send(0, near)
        self._links[tag] = link
        return tag

    async def await_loss(self, tag: int) -> tuple[str, Blame | None]:
        return await self._links.pop(tag).wait_for_failure()

    def note_fallback(self, number: int, placement: Placement) -> None:
        self._offered[number].handle.note_fallback(placement)
