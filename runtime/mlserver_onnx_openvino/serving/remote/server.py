"""The side of the process that runs a model: it answers the calls of one `Link`."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable

from ...core.errors import LoadError, as_request_error
from ...core.logs import logger, request_id
from ...core.messages import Backend, InferRequest, InferResult
from ...core.runs import current_call
from ..recipe import Recipe
from .channel import Channel, Kind
from .packets import pack, pack_small, unpack

# Gives the model for an OPEN message's value, and takes it back at the end of the
# block.
Opener = Callable[[Recipe | None], contextlib.AbstractAsyncContextManager[Backend]]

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
        self._closed = asyncio.Event()
        self.channel = Channel(self._receive, self._closed.set)
        self._lifetime: asyncio.Task[None] | None = None

    async def serve(self, end: socket.socket) -> None:
        """Returns once the connection has closed, without waiting for any run."""
        await self.channel.open(end)
        await self._closed.wait()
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
            self._lifetime = asyncio.create_task(self._hold_open(number, body))

    async def _hold_open(self, number: int, body: memoryview) -> None:
        try:
            async with self._opener((await unpack(body))[0]) as self._backend:
                self._placement = self._backend.info.placement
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
            status = self._backend.is_ready, self._backend.statistics()
            if status != last or (looks := looks + 1) >= _LOOKS_A_HEARTBEAT:
                self.channel.send_value(Kind.STATUS, 0, status)
                last, looks = status, 0
            await asyncio.sleep(_STATUS_SECONDS)

    async def _answer(self, number: int, body: memoryview, is_stream: bool) -> None:
        self.input_bytes += len(body)
        try:
            (identifier, *fields), inputs = await unpack(body)
            request = InferRequest(identifier, inputs, *fields)
            request.hold = functools.partial(self.channel.send_value, Kind.HOLD, number)
            request_id.set(identifier)
            current_call.set(number)
            if is_stream:
                await self._stream(number, request)
            else:
                await self._send(number, await self._backend.infer(request))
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
                    await self._send(number, part)
        finally:
            del self._windows[number]
        self.channel.send(Kind.END, number)

    async def _send(self, number: int, result: InferResult) -> None:
        # The placement hardly ever differs from the one that OPEN was answered with.
        placement = None if result.placement is self._placement else result.placement
        times = (result.queued_seconds, result.run_seconds)
        counts = (result.batch_rows, result.diverted, result.tokens, result.progress)
        fields = (*times, placement, *counts)
        parts = pack_small(fields, result.outputs) or await pack(fields, result.outputs)
        self.channel.send(Kind.RESULT, number, parts)
