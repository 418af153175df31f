"""The server's side of the connection to one process that runs a model."""

import asyncio
import itertools
import socket
import time
from collections.abc import AsyncGenerator, Collection

from np_gzip_core.streams import Buffer

from ...core.errors import RequestError, Unavailable
from ...core.messages import InferRequest, InferResult, ModelInfo, Placement, Statistics
from ...scheduling.coalescer import Coalescer
from ..recipe import Recipe
from .channel import Channel, Kind
from .log_relay import write_record
from .packets import pack, pack_small, unpack, unpack_small

# A call gets the kind and body of each of its messages, or the error that ends it.
_Message = tuple[int, memoryview] | RequestError
_Call = tuple[Kind, int, list[Buffer]]


class _Inbox:
    """A queue with one reader, which costs less than asyncio's."""

    __slots__ = ("_waiter", "messages")

    def __init__(self) -> None:
        self.messages: list[_Message] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, message: _Message) -> None:
        self.messages.append(message)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def arrival(self) -> asyncio.Future[None]:
        self._waiter = asyncio.Future()
        return self._waiter


class Interrupted(Unavailable):
    """Another request had the process ended, so this one may be sent again."""


class Link:
    """Sends calls and matches up the replies. Everything runs on the event loop.

    Once the connection has closed, calls wait until `fail` says why.
    """

    placement: Placement

    def __init__(self) -> None:
        self.calls: dict[int, _Inbox] = {}
        self.closed = asyncio.Event()
        self.statistics, self.is_ready = Statistics(), True
        # Whoever watches the process counts this up. Each status message resets it.
        self.silent_seconds = 0.0
        # Set if the process ended itself: the calls that are to blame, and their error.
        self.ending: tuple[Collection[int], RequestError] | None = None
        self._failure: RequestError | None = None
        self._channel = Channel(self._receive, self.closed.set)
        self._coalescer: Coalescer[_Call] | None = None
        self._numbers = itertools.count(1)

    async def open(self, end: socket.socket, recipe: Recipe | None) -> ModelInfo:
        """Have the process load the model. Raises its `LoadError`, if it cannot."""
        await self._channel.open(end)
        number, inbox = self._new_call()
        try:
            self._channel.send(Kind.OPEN, number, await pack(recipe, {}))
            _, body = await self._next(inbox, None)
        finally:
            del self.calls[number]
        info: ModelInfo = (await unpack(body))[0]
        self.placement = info.placement
        if info.max_batch_size > 1:
            # The other process cannot see that this one is busy reading more requests.
            self._coalescer = Coalescer(info.max_batch_size, self._send_together)
        return info

    async def infer(self, request: InferRequest) -> InferResult:
        number, inbox = self._new_call()
        try:
            await self._send(Kind.INFER, number, request)
            _, body = await self._next(inbox, request)
        except asyncio.CancelledError:
            self._channel.send(Kind.WITHDRAW, number)
            raise
        finally:
            del self.calls[number]
        return await self._result(body)

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        number, inbox = self._new_call()
        try:
            await self._send(Kind.STREAM, number, request)
            while (message := await self._next(inbox, request))[0] != Kind.END:
                yield await self._result(message[1])
                self._channel.send(Kind.MORE, number)
        finally:
            self._channel.send(Kind.WITHDRAW, number)
            del self.calls[number]

    def fail(self, cause: str) -> None:
        """Close the connection, and end all calls with an error that gives `cause`."""
        self._channel.close()
        self.closed.set()
        blamed, error = self.ending or ((), None)
        self._failure = (Interrupted if error else Unavailable)(cause)
        for number, inbox in self.calls.items():
            inbox.put(error if error and number in blamed else self._failure)

    def _new_call(self) -> tuple[int, _Inbox]:
        number = next(self._numbers)
        inbox = self.calls[number] = _Inbox()
        if self._failure:
            inbox.put(self._failure)
        return number, inbox

    async def _send(self, kind: Kind, number: int, request: InferRequest) -> None:
        fields = (request.id, request.parameters, request.raw, request.deadline)
        value = (*fields, request.size)
        parts = None if request.parameters else pack_small(value, request.inputs)
        call = kind, number, parts or await pack(value, request.inputs)
        if self._coalescer:
            self._coalescer.add(call, time.monotonic(), len(self.calls) > 1)
        else:
            self._channel.send(*call)

    def _send_together(self, calls: list[_Call]) -> None:
        for kind, number, parts in calls:
            if number in self.calls:
                self._channel.send(kind, number, parts)

    async def _next(
        self, inbox: _Inbox, request: InferRequest | None
    ) -> tuple[int, memoryview]:
        while True:
            if not inbox.messages:
                await inbox.arrival()
            message = inbox.messages.pop(0)
            if isinstance(message, RequestError):
                # Each call gets its own copy, as raising one attaches a traceback.
                raise type(message)(*message.args)
            kind, body = message
            if kind == Kind.ERROR:
                raise (await unpack(body))[0]
            if kind != Kind.HOLD:
                return message
            if request and request.hold:
                request.hold(unpack_small(body)[0])

    async def _result(self, body: memoryview) -> InferResult:
        (queued, ran, placement, *rest), outputs = await unpack(body)
        self.placement = placement or self.placement
        return InferResult(outputs, queued, ran, self.placement, *rest)

    def _receive(self, kind: int, number: int, body: memoryview) -> None:
        if inbox := self.calls.get(number):
            inbox.put((kind, body))
        elif kind == Kind.STATUS:
            self.is_ready, self.statistics = unpack_small(body)[0]
            self.silent_seconds = 0
        elif kind == Kind.LOG:
            write_record(unpack_small(body)[0])
        elif kind == Kind.ENDING:
            self.ending = unpack_small(body)[0]
            self.closed.set()
