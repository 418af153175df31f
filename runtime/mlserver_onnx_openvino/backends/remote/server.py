"""Answers the `ModelClient`s of other processes with the models of this one."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, Callable

from ...core.errors import Unavailable, as_request_error
from ...core.logs import request_id
from ...core.messages import InferRequest, InferResult
from ...ipc.peer import Peer
from ..base import Backend


class ModelServer:
    """Serves models by their numbers, on the event loop.

    A model's own process has one model, with the number 0. MLServer's process serves
    the models that run in it to the other front ends.
    """

    def __init__(self) -> None:
        self.backends: dict[int, Backend] = {}
        # This is called before each request.
        self.on_request: Callable[[], None] = lambda: None
        self._connections: dict[ModelConnection, asyncio.Task[None]] = {}

    @property
    def calls(self) -> set[int]:
        """The numbers of the calls whose callers are still waiting."""
        return {number for each in self._connections for number in each.peer.incoming}

    @property
    def input_bytes(self) -> int:
        """The total size of the requests in progress."""
        return sum(each.peer.incoming_bytes for each in self._connections)

    def accept(
        self, end: socket.socket, connection: "ModelConnection | None" = None
    ) -> None:
        """Serves the client at the other end of the socket, until it disconnects."""
        connection = connection or ModelConnection(self)
        self._connections[connection] = asyncio.create_task(
            self._serve(connection, end)
        )

    async def _serve(self, connection: "ModelConnection", end: socket.socket) -> None:
        try:
            await connection.peer.open(end)
            await connection.peer.closed.wait()
        finally:
            del self._connections[connection]


class ModelConnection:
    """The methods that one `ModelClient` can call.

    They turn any exception into a `RequestError`, which the caller's process logs.
    """

    def __init__(self, server: ModelServer) -> None:
        self.server = server
        self.peer = Peer(self)

    async def infer(self, model: int, request: InferRequest) -> InferResult:
        try:
            return await self._begin(model, request).infer(request)
        except Exception as error:
            raise as_request_error(error) from None

    async def stream(
        self, model: int, request: InferRequest
    ) -> AsyncGenerator[InferResult, None]:
        try:
            parts = self._begin(model, request).stream(request)
            async with contextlib.aclosing(parts):
                async for part in parts:
                    yield part
        except Exception as error:
            raise as_request_error(error) from None

    def _begin(self, model: int, request: InferRequest) -> Backend:
        backend = self.server.backends.get(model)
        if backend is None:
            raise Unavailable("the model was unloaded")
        self.server.on_request()
        request.hold = self.peer.progress_reporter()
        request_id.set(request.id)
        return backend
