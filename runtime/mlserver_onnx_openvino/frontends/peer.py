"""Calls between the supervisor and a front end, in both directions."""

import asyncio
import inspect
import itertools
import socket
from collections.abc import Awaitable
from typing import Any

from ..backends.remote.channel import Channel, Kind
from ..backends.remote.packets import unpack_now
from ..core.errors import RequestError, Unavailable, as_request_error
from ..core.logs import logger


class Peer:
    """The other process calls the methods of `own`, on the event loop and in order.

    Cancelling a call cancels its method there. So does the loss of the connection.
    """

    def __init__(self, own: object) -> None:
        self._own = own
        self._channel = Channel(self._receive)
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self.closed = self._channel.closed

    async def open(self, end: socket.socket) -> None:
        await self._channel.open(end)

    def tell(self, method: str, *arguments: object) -> None:
        """For a method that is no coroutine, and whose result is not needed."""
        self._channel.send_value(Kind.CALL, 0, (method, arguments))

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises the method's `RequestError`, or `Unavailable` after `close`."""
        if self.closed.is_set():
            raise Unavailable("a front end was lost")
        number = next(self._numbers)
        result = self._waiting[number] = asyncio.Future[Any]()
        self._channel.send_value(Kind.CALL, number, (method, arguments))
        try:
            return await result
        except asyncio.CancelledError:
            self._channel.send(Kind.WITHDRAW, number)
            raise
        finally:
            del self._waiting[number]

    def close(self) -> None:
        self._channel.close()
        self.closed.set()
        for result in self._waiting.values():
            if not result.done():
                result.set_exception(Unavailable("a front end was lost"))
        for task in self._answering.values():
            task.cancel()

    def _receive(self, kind: int, number: int, body: memoryview) -> None:
        if kind == Kind.CALL:
            self._begin(number, *unpack_now(body))
        elif kind == Kind.WITHDRAW:
            if task := self._answering.get(number):
                task.cancel()
        elif (result := self._waiting.get(number)) and not result.done():
            is_error = kind == Kind.ERROR
            (result.set_exception if is_error else result.set_result)(unpack_now(body))

    def _begin(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(self._own, method)(*arguments)
        except Exception as error:
            self._fail(number, error)
            return
        if inspect.isawaitable(result):
            task = asyncio.create_task(self._finish(number, result))
            self._answering[number] = task
            task.add_done_callback(lambda _: self._answering.pop(number))
        elif number:
            self._channel.send_value(Kind.RESULT, number, result)

    async def _finish(self, number: int, result: Awaitable[object]) -> None:
        try:
            self._channel.send_value(Kind.RESULT, number, await result)
        except Exception as error:
            self._fail(number, error)

    def _fail(self, number: int, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("a call between front ends failed", exc_info=error)
        self._channel.send_value(Kind.ERROR, number, as_request_error(error))
