"""The side of the process that runs a model: it answers the calls of one `Link`."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable

from ...core.errors import LoadError, as_request_error
from ...core.logs import logger, request_id
from ...core.messages import Backend, InferRequest
from ...core.runs import current_call
from ..spec import ModelSpec
from .channel import Channel, Kind
from .packets import pack, unpack

Opener = Callable[[ModelSpec], Awaitable[Backend]]
# How many parts of a stream may be on their way to a caller who is slow to take them.
_STREAM_WINDOW = 8
# The status is sent when it has changed, and also after this many looks at it.
_STATUS_SECONDS, _LOOKS_A_HEARTBEAT = 0.2, 5


class RpcServer:
    """Serves one model over one connection, on the event loop."""

    _backend: Backend

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self.calls: dict[int, asyncio.Task[None]] = {}
        self.on_call: Callable[[], None] = lambda: None
        # What the inputs of the calls take.
        self.input_bytes = 0
        self._windows: dict[int, asyncio.Semaphore] = {}
        self.channel = Channel(self._receive)
        self._lifetime: asyncio.Task[None] | None = None

    async def serve(self, end: socket.socket) -> None:
        """Returns once the connection has closed, without waiting for any run."""
        await self.channel.open(end)
        await self.channel.closed.wait()
        for task in [*self.calls.values(), self._lifetime]:
            if task:
                task.cancel()

    def _receive(self, kind: int, number: int, body: memoryview) -> None:
        if kind in (Kind.INFER, Kind.STREAM):
            self.on_call()
            answer = self._answer(number, body, is_stream=kind == Kind.STREAM)
            self.calls[number] = asyncio.create_task(answer)
        elif kind == Kind.WITHDRAW:
            if task := self.calls.pop(number, None):
                task.cancel()
        elif kind == Kind.MORE:
            if window := self._windows.get(number):
                window.release()
        elif kind == Kind.OPEN:
            self._lifetime = asyncio.create_task(self._open(number, body))

    async def _open(self, number: int, body: memoryview) -> None:
        try:
            self._backend = await self._opener(await unpack(body))
            self.channel.send_value(Kind.RESULT, number, self._backend.info)
            await self._report_status()
        except LoadError as error:
            self.channel.send_value(Kind.ERROR, number, LoadError(str(error)))
        except Exception as error:
            logger.exception("the load failed with an unexpected error")
            self.channel.send_value(Kind.ERROR, number, LoadError(repr(error)))

    async def _report_status(self) -> None:
        last, looks = None, 0
        while True:
            status = self._backend.statistics()
            if status != last or (looks := looks + 1) >= _LOOKS_A_HEARTBEAT:
                self.channel.send_value(Kind.STATUS, 0, status)
                last, looks = status, 0
            await asyncio.sleep(_STATUS_SECONDS)

    async def _answer(self, number: int, body: memoryview, is_stream: bool) -> None:
        self.input_bytes += len(body)
        try:
            request: InferRequest = await unpack(body)
            request.hold = functools.partial(self.channel.send_value, Kind.HOLD, number)
            request_id.set(request.id)
            current_call.set(number)
            if is_stream:
                await self._stream(number, request)
            else:
                result = await self._backend.infer(request)
                self.channel.send(Kind.RESULT, number, await pack(result))
        except Exception as error:
            self.channel.send_value(Kind.ERROR, number, as_request_error(error))
        finally:
            self.input_bytes -= len(body)
            self.calls.pop(number, None)

    async def _stream(self, number: int, request: InferRequest) -> None:
        window = self._windows[number] = asyncio.Semaphore(_STREAM_WINDOW)
        try:
            async with contextlib.aclosing(self._backend.stream(request)) as parts:
                async for part in parts:
                    await window.acquire()
                    self.channel.send(Kind.RESULT, number, await pack(part))
        finally:
            del self._windows[number]
        self.channel.send_value(Kind.RESULT, number, None)
