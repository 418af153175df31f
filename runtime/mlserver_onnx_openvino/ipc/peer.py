"""Calls and streams between two processes, in both directions."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import socket
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, cast

from np_gzip_core.streams import Buffer

from ..core.errors import LoadError, RequestError, as_request_error
from ..core.logs import logger
from ..core.runs import current_call
from .channel import Channel, Kind
from .packets import pack, unpack, unpack_now

# How many results of a stream may be on their way to a caller who is slow to take them.
_STREAM_WINDOW = 8
# Call numbers are unique among all processes, so one process can serve several callers.
_numbers = itertools.count(os.getpid() << 40)

# A waiting call gets the kind and body of each of its messages, or an error.
_Inbox = asyncio.Queue[tuple[int, memoryview] | RequestError]
OnProgress = Callable[[Any], object]


class Peer:
    """One end of a connection. It is used on the event loop.

    The other process calls the public methods of `target` by name. Cancelling a call
    cancels its method there, and so does the loss of the connection. A method's
    `RequestError` or `LoadError` is raised in its caller.

    After the connection is lost, `closed` is set. The calls from this side wait until
    the owner has found the cause, and passes it to `close`.
    """

    def __init__(self, target: object) -> None:
        self._target = target
        self._channel = Channel(self._receive, self._on_disconnect)
        self.closed = asyncio.Event()
        self._error: RequestError | None = None
        # The calls from this process, and those from the other, by their numbers.
        self.outgoing: dict[int, _Inbox] = {}
        self.incoming: dict[int, asyncio.Task[None]] = {}
        # The total size of the arguments of the incoming calls.
        self.incoming_bytes = 0
        self._windows: dict[int, asyncio.Semaphore] = {}

    async def open(self, end: socket.socket) -> None:
        await self._channel.open(end)

    def notify(self, method: str, *arguments: object) -> None:
        """Calls a synchronous method. It runs before anything that is sent later."""
        self._channel.send_value(Kind.NOTIFY, 0, (method, arguments))

    async def call(
        self,
        method: str,
        *arguments: object,
        on_progress: OnProgress | None = None,
        defer: Callable[[Callable[[], None]], None] | None = None,
    ) -> Any:
        """Returns the method's result.

        `defer` is given the function that sends the call, and chooses when to run it.
        """
        body = await pack((method, arguments))
        with self._new_call() as (number, inbox):
            send = functools.partial(self._send_call, Kind.CALL, number, body)
            if defer:
                defer(send)
            else:
                send()
            _, result = await self._next_reply(inbox, on_progress)
        return result

    async def stream(
        self, method: str, *arguments: object, on_progress: OnProgress | None = None
    ) -> AsyncGenerator[Any, None]:
        """Yields the results of a method that is an asynchronous generator."""
        body = await pack((method, arguments))
        with self._new_call() as (number, inbox):
            self._send_call(Kind.STREAM, number, body)
            while True:
                kind, result = await self._next_reply(inbox, on_progress)
                if kind == Kind.END:
                    return
                yield result
                self._channel.send(Kind.ACK, number)

    def progress_reporter(self) -> Callable[[Any], None]:
        """For a method of `target`: passes values to its caller's `on_progress`."""
        return functools.partial(
            self._channel.send_value, Kind.PROGRESS, current_call.get()
        )

    def fail_call(self, number: int, error: RequestError) -> None:
        """Ends an outgoing call with this error, if it is still waiting."""
        if inbox := self.outgoing.get(number):
            inbox.put_nowait(error)

    def disconnect(self) -> None:
        """Ends the connection after all that was sent has been written."""
        self._channel.close(flush=True)

    def close(self, error: RequestError) -> None:
        """Ends the connection. All outgoing calls, and any later ones, get `error`."""
        self._error = error
        self._channel.close()
        self._on_disconnect()
        for inbox in self.outgoing.values():
            inbox.put_nowait(error)

    @contextlib.contextmanager
    def _new_call(self) -> Iterator[tuple[int, _Inbox]]:
        number = next(_numbers)
        inbox = _Inbox()
        self.outgoing[number] = inbox
        if self._error:
            inbox.put_nowait(self._error)
        try:
            yield number, inbox
        except (asyncio.CancelledError, GeneratorExit):
            self._channel.send(Kind.CANCEL, number)
            raise
        finally:
            del self.outgoing[number]

    def _send_call(self, kind: Kind, number: int, body: list[Buffer]) -> None:
        # A deferred call may have been cancelled in the meantime.
        if number in self.outgoing:
            self._channel.send(kind, number, body)

    async def _next_reply(
        self, inbox: _Inbox, on_progress: OnProgress | None
    ) -> tuple[int, Any]:
        """Returns the kind and the value of the next RESULT or END message."""
        while True:
            message = await inbox.get()
            if isinstance(message, RequestError):
                # Each call gets its own copy, as raising an error attaches a traceback.
                raise type(message)(*message.args)
            kind, body = message
            value = await unpack(body) if body else None
            if kind == Kind.ERROR:
                raise cast(Exception, value)
            if kind != Kind.PROGRESS:
                return kind, value
            if on_progress:
                on_progress(value)

    def _receive(self, kind: int, number: int, body: memoryview) -> None:
        if kind in (Kind.CALL, Kind.STREAM):
            answer = self._answer(number, body, is_stream=kind == Kind.STREAM)
            self.incoming[number] = asyncio.create_task(answer)
        elif inbox := self.outgoing.get(number):
            inbox.put_nowait((kind, body))
        elif kind == Kind.ACK:
            if window := self._windows.get(number):
                window.release()
        elif kind == Kind.CANCEL:
            if task := self.incoming.pop(number, None):
                task.cancel()
        elif kind == Kind.NOTIFY:
            method, arguments = unpack_now(body)
            try:
                getattr(self._target, method)(*arguments)
            except Exception:
                logger.exception("a message between processes failed")

    def _on_disconnect(self) -> None:
        self.closed.set()
        while self.incoming:
            _, task = self.incoming.popitem()
            task.cancel()

    async def _answer(self, number: int, body: memoryview, is_stream: bool) -> None:
        self.incoming_bytes += len(body)
        current_call.set(number)
        try:
            method, arguments = await unpack(body)
            result = getattr(self._target, method)(*arguments)
            if is_stream:
                await self._send_stream(number, result)
                return
            if inspect.isawaitable(result):
                result = await result
            self._channel.send(Kind.RESULT, number, await pack(result))
        except LoadError as error:
            self._channel.send_value(Kind.ERROR, number, LoadError(str(error)))
        except Exception as error:
            if not isinstance(error, RequestError):
                logger.exception("a call between processes failed")
            self._channel.send_value(Kind.ERROR, number, as_request_error(error))
        finally:
            self.incoming_bytes -= len(body)
            self.incoming.pop(number, None)

    async def _send_stream(
        self, number: int, results: AsyncGenerator[Any, None]
    ) -> None:
        window = asyncio.Semaphore(_STREAM_WINDOW)
        self._windows[number] = window
        try:
            async with contextlib.aclosing(results):
                async for result in results:
                    await window.acquire()
                    self._channel.send(Kind.RESULT, number, await pack(result))
        finally:
            del self._windows[number]
        self._channel.send(Kind.END, number)
