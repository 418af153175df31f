"""The main process's view of one other front end, from its start to its loss."""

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
from ..serving.shared_counters import counter_table
from . import relay
from .messages import FrontEndSettings, Port, Routes
from .publishing import PublishedModel

# A front end that waits this long for a model's process asks again.
_CONNECT_SECONDS = 60


class FrontEndProcess:
    """Starts the front end's process at once.

    That calls `log` and the methods after it.
    """

    def __init__(
        self, apps: Mapping[Port, ASGIApp], published: Mapping[int, PublishedModel]
    ) -> None:
        self._apps = apps
        self._published = published
        self._process = ChildProcess(str(__package__), counter_table().descriptor)
        self.peer = Peer(self)
        self._tags = itertools.count(len(Port))
        # The numbers of the models for which the front end has a handle.
        self.known: set[int] = set()
        # For each model process that the front end connects to, this has the main
        # process's own client.
        self._clients: dict[int, ModelClient] = {}
        self.is_responsive = True

    async def start(
        self, index: int, setup: FrontEndSettings, models: ModelServer
    ) -> None:
        await self.peer.open(self._process.socket)
        near, tag = self._new_connection()
        models.accept(near)
        shared = counter_table().width, index, counter_table().descriptor
        await self.peer.call("start", setup, shared, tag)

    def take_connection(self, port: Port, accepted: socket.socket) -> bool:
        return self.is_responsive and self._process.handover.send(port, accepted)

    def update(self, routes: Routes) -> None:
        numbers = {n for n in routes.models.values() if isinstance(n, int)} - self.known
        self.known |= numbers
        self.peer.notify(
            "update", routes, [self._published[n].descriptor for n in numbers]
        )

    async def wait_for_loss(self) -> str:
        await self.peer.closed.wait()
        code = await self._process.exit_code()
        return "closed its connection" if code is None else describe_exit(code)

    async def kill(self) -> None:
        self.peer.close(Unavailable("a front end was lost"))
        await self._process.kill()

    def _new_connection(self) -> tuple[socket.socket, int]:
        """Returns one end of a new connection, and the tag under which the front end
        gets the other.
        """
        near, far = socket.socketpair()
        tag = next(self._tags)
        if not self._process.handover.send(tag, far):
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
        return await self._published[number].spec_for_copy()

    async def connect(self, number: int) -> int:
        """Connects the front end to the model's process, once that is up."""
        backend = self._published[number].backend
        assert isinstance(backend, RemoteBackend)
        client, _ = await backend.route(time.monotonic() + _CONNECT_SECONDS)
        near, tag = self._new_connection()
        # If the process has just been lost, this closes the socket, and `await_loss`
        # says why.
        with near:
            client.handover.send(0, near)
        self._clients[tag] = client
        return tag

    async def await_loss(self, tag: int) -> tuple[str, Blame | None]:
        return await self._clients.pop(tag).wait_for_failure()

    def note_fallback(self, number: int, placement: Placement) -> None:
        self._published[number].handle.note_fallback(placement)
