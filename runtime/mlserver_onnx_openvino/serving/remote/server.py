"""The worker's side: runs the calls that arrive, and withdraws those it is told to."""

import asyncio
import socket
from collections.abc import Callable

from ...core.errors import RequestError, as_request_error
from ...core.logs import request_id
from ...core.messages import Backend, InferRequest, InferResult
from .channel import Channel


class RpcServer:
    """Serves one model over one connection. A call of None withdraws its number."""

    def __init__(self, backend: Backend, on_close: Callable[[], None]) -> None:
        self._backend = backend
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._channel = Channel(self._receive, on_close)

    async def open(self, end: socket.socket) -> None:
        await self._channel.open(end)

    def _receive(self, number: int, request: InferRequest | None) -> None:
        if request is not None:
            self._tasks[number] = asyncio.create_task(self._answer(number, request))
        elif task := self._tasks.pop(number, None):
            task.cancel()

    async def _answer(self, number: int, request: InferRequest) -> None:
        request_id.set(request.id)
        result: InferResult | RequestError
        try:
            result = await self._backend.infer(request)
        except Exception as error:
            result = as_request_error(error)
        self._tasks.pop(number, None)
        try:
            self._channel.send(number, result)
        except Exception as error:  # A pipeline's output that cannot be pickled.
            self._channel.send(number, as_request_error(error))
