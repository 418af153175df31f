"""The side of the process that runs a model: it answers the calls of `Link`s."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any

from ...core.errors import LoadError, Unavailable, as_request_error
from ...core.logs import logger, request_id
from ...core.messages import Backend, InferResult
from ...core.runs import current_call
from ..spec import ModelSpec
from .channel import Channel, Kind
from .packets import pack, unpack

Opener = Callable[[ModelSpec], Awaitable[Backend]]
# How many parts of a stream may be on their way to a caller who is slow to take them.
_STREAM_WINDOW = 8
# The status is sent when it has changed, and also after this many looks at it.
_STATUS_SECONDS = 0.2
_LOOKS_A_HEARTBEAT = 5


class RpcServer:
    """Serves models to `Link`s, on the event loop.

    A model's own process has one model, as target 0. The supervisor has those that run
    in it. No two links give their calls the same numbers.
    """

    def __init__(self) -> None:
        self.backends: dict[int, Backend] = {}
        self.calls: dict[int, asyncio.Task[None]] = {}
        self.on_call: Callable[[], None] = lambda: None
        # What the inputs of the calls take.
        self.input_bytes = 0
        self._windows: dict[int, asyncio.Semaphore] = {}
        # That of `serve`.
        self.channel = self._new_channel()
        self._callers: dict[int, Channel] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, end: socket.socket, opener: Opener) -> None:
        """For the link that has the model opened. Returns once that has closed."""
        self._opener = opener
        await self._attend(self.channel, end)
        for task in self._tasks:
            task.cancel()

    def join(self, end: socket.socket) -> None:
        """For a link that only sends requests."""
        self._start(self._attend(self._new_channel(), end))

    def _new_channel(self) -> Channel:
        channel: Channel = Channel(lambda *message: self._receive(channel, *message))
        return channel

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _attend(self, channel: Channel, end: socket.socket) -> None:
        await channel.open(end)
        await channel.closed.wait()
        for number in [n for n, caller in self._callers.items() if caller is channel]:
            self._withdraw(number)

    def _withdraw(self, number: int) -> None:
        if task := self.calls.pop(number, None):
            del self._callers[number]
            task.cancel()

    def _receive(
        self, channel: Channel, kind: int, number: int, body: memoryview
    ) -> None:
        if kind in (Kind.INFER, Kind.STREAM):
            self.on_call()
            answer = self._answer(channel, number, body, kind == Kind.STREAM)
            self.calls[number] = asyncio.create_task(answer)
            self._callers[number] = channel
        elif kind == Kind.WITHDRAW:
            self._withdraw(number)
        elif kind == Kind.MORE:
            if window := self._windows.get(number):
                window.release()
        elif kind == Kind.OPEN:
            self._start(self._open(number, body))

    async def _open(self, number: int, body: memoryview) -> None:
        try:
            backend = self.backends[0] = await self._opener(await unpack(body))
            self.channel.send_value(Kind.RESULT, number, backend.info)
            await self._report_status()
        except LoadError as error:
            self.channel.send_value(Kind.ERROR, number, LoadError(str(error)))
        except Exception as error:
            logger.exception("the load failed with an unexpected error")
            self.channel.send_value(Kind.ERROR, number, LoadError(repr(error)))

    async def _report_status(self) -> None:
        last = None
        looks = 0
        while True:
            status = self.backends[0].statistics()
            if status != last or (looks := looks + 1) >= _LOOKS_A_HEARTBEAT:
                self.channel.send_value(Kind.STATUS, 0, status)
                last = status
                looks = 0
            await asyncio.sleep(_STATUS_SECONDS)

    async def _answer(
        self, channel: Channel, number: int, body: memoryview, is_stream: bool
    ) -> None:
        self.input_bytes += len(body)
        try:
            target, request = await unpack(body)
            if (backend := self.backends.get(target)) is None:
                raise Unavailable("the model was unloaded")
            request.hold = functools.partial(channel.send_value, Kind.HOLD, number)
            request_id.set(request.id)
            current_call.set(number)
            if is_stream:
                await self._stream(channel, number, backend.stream(request))
            else:
                channel.send(
                    Kind.RESULT, number, await pack(await backend.infer(request))
                )
        except Exception as error:
            channel.send_value(Kind.ERROR, number, as_request_error(error))
        finally:
            self.input_bytes -= len(body)
            self.calls.pop(number, None)
            self._callers.pop(number, None)

    async def _stream(
        self, channel: Channel, number: int, parts: AsyncGenerator[InferResult, None]
    ) -> None:
        window = self._windows[number] = asyncio.Semaphore(_STREAM_WINDOW)
        try:
            async with contextlib.aclosing(parts):
                async for part in parts:
                    await window.acquire()
                    channel.send(Kind.RESULT, number, await pack(part))
        finally:
            del self._windows[number]
        channel.send_value(Kind.RESULT, number, None)
