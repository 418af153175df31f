"""A front end's side of the connection to one process that runs a model."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from collections.abc import AsyncGenerator, Collection, Iterator
from dataclasses import replace
from typing import Any

from np_gzip_core.streams import Buffer

from ...core.errors import RequestError, Unavailable
from ...core.messages import InferRequest, InferResult, ModelInfo, Statistics
from ...scheduling.coalescer import Coalescer
from ..spec import ModelSpec
from .channel import Channel, Kind
from .handover import Handover
from .log_relay import write_record
from .packets import pack, unpack, unpack_now

# A call gets the kind and body of each of its messages, or the error that ends it.
_Message = tuple[int, memoryview] | RequestError
_Inbox = asyncio.Queue[_Message]
Ending = tuple[Collection[int], RequestError]


class Interrupted(Unavailable):
    """Another request had the process ended, so this one may be sent again."""


class Link:
    """Sends calls and matches up the replies. Everything runs on the event loop.

    Once the connection has closed, calls wait until `fail` says why.
    """

    # Set by a `Supervisor`, to pass the process further connections.
    handover: Handover

    def __init__(self) -> None:
        self.calls: dict[int, _Inbox] = {}
        self.statistics = Statistics()
        # Whoever watches the process counts this up. Each status message resets it.
        self.silent_seconds = 0.0
        # Set if the process ended itself: the calls that are to blame, and their error.
        self.ending: Ending | None = None
        self._failure: RequestError | None = None
        self._channel = Channel(self._receive)
        self.closed = self._channel.closed
        # Unique among the processes that call one model.
        self._numbers = itertools.count(os.getpid() << 40)
        self._has_failed = asyncio.Event()

    async def open(self, end: socket.socket, spec: ModelSpec) -> ModelInfo:
        """Have the process load the model. Raises its `LoadError`, if it cannot."""
        await self._channel.open(end)
        with self._call() as (number, inbox):
            self._channel.send(Kind.OPEN, number, await pack(spec))
            info: ModelInfo = await self._next(inbox, None)
        self._send_in_groups_of(info.max_batch_size)
        return info

    async def join(self, end: socket.socket, max_batch_size: int = 0) -> None:
        """In place of `open`, for a process that has its models already."""
        await self._channel.open(end)
        self._send_in_groups_of(max_batch_size)

    def _send_in_groups_of(self, size: int) -> None:
        """The other process cannot see that this one is busy reading more requests."""
        loop = asyncio.get_running_loop()
        self._coalescer = Coalescer(size, self._send_together, loop)

    async def infer(self, request: InferRequest, target: int = 0) -> InferResult:
        body = await pack((target, replace(request, hold=None)))
        with self._call() as (number, inbox):
            self._coalescer.add((number, body), time.monotonic(), len(self.calls) > 1)
            result: InferResult = await self._next(inbox, request)
        return result

    async def stream(
        self, request: InferRequest, target: int = 0
    ) -> AsyncGenerator[InferResult, None]:
        body = await pack((target, replace(request, hold=None)))
        with self._call() as (number, inbox):
            self._channel.send(Kind.STREAM, number, body)
            while part := await self._next(inbox, request):
                yield part
                self._channel.send(Kind.MORE, number)

    def fail(self, cause: str) -> None:
        """Close the connection, and end all calls with an error that gives `cause`."""
        if self._failure:
            return
        self._channel.close()
        self.closed.set()
        blamed, error = self.ending or ((), None)
        self._failure = (Interrupted if error else Unavailable)(cause)
        for number, inbox in self.calls.items():
            inbox.put_nowait(error if error and number in blamed else self._failure)
        self._has_failed.set()

    async def loss(self) -> tuple[str, Ending | None]:
        """Waits for `fail`. Returns what another link to the process needs for that."""
        await self._has_failed.wait()
        assert self._failure
        return self._failure.message, self.ending

    @contextlib.contextmanager
    def _call(self) -> Iterator[tuple[int, _Inbox]]:
        number = next(self._numbers)
        inbox = self.calls[number] = _Inbox()
        if self._failure:
            inbox.put_nowait(self._failure)
        try:
            yield number, inbox
        except (asyncio.CancelledError, GeneratorExit):
            self._channel.send(Kind.WITHDRAW, number)
            raise
        finally:
            del self.calls[number]

    def _send_together(self, calls: list[tuple[int, list[Buffer]]]) -> None:
        for number, body in calls:
            if number in self.calls:
                self._channel.send(Kind.INFER, number, body)

    async def _next(self, inbox: _Inbox, request: InferRequest | None) -> Any:
        while not isinstance(message := await inbox.get(), RequestError):
            kind = message[0]
            value = await unpack(message[1])
            if kind == Kind.ERROR:
                raise value
            if kind == Kind.RESULT:
                return value
            if request and request.hold:
                request.hold(value)
        # Each call gets its own copy, as raising one attaches a traceback.
        raise type(message)(*message.args)

    def _receive(self, kind: int, number: int, body: memoryview) -> None:
        if inbox := self.calls.get(number):
            inbox.put_nowait((kind, body))
        elif kind == Kind.STATUS:
            self.statistics = unpack_now(body)
            self.silent_seconds = 0
        elif kind == Kind.LOG:
            write_record(unpack_now(body))
        elif kind == Kind.ENDING:
            self.ending = unpack_now(body)
            self.closed.set()
