"""Has the supervisor's ASGI applications answer a request that came to a front end."""

import asyncio
import contextlib
import contextvars
import itertools

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import Unavailable
from ..core.logs import logger
from ..ipc.peer import Peer
from ..transports.context import CANCELS, HAS_WHOLE_BODY
from .messages import Port

# The event loop keeps only weak references to tasks.
_running: set[asyncio.Task[None]] = set()


class Relay:
    """The front end's side. The supervisor reads and writes at its own pace."""

    def __init__(self, supervisor: Peer) -> None:
        self._supervisor = supervisor
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Receive, Send]] = {}

    async def forward(
        self, port: Port, scope: Scope, receive: Receive, send: Send
    ) -> None:
        theirs = {**scope, CANCELS: False}
        scope[CANCELS] = True
        unread = [await receive()] if HAS_WHOLE_BODY in scope else []
        self._open[number := next(self._numbers)] = receive, send
        try:
            await self._supervisor.call("answer", port, number, theirs, unread)
        finally:
            del self._open[number]

    async def receive(self, number: int) -> Message:
        if number not in self._open:
            return {"type": "http.disconnect"}
        return await self._open[number][0]()

    async def send(self, number: int, messages: list[Message]) -> None:
        if found := self._open.get(number):
            for message in messages:
                await found[1](message)


async def answer(
    app: ASGIApp, frontend: Peer, number: int, scope: Scope, unread: list[Message]
) -> None:
    """The supervisor's side. It is cancelled when the client leaves."""
    held: list[Message] = []

    async def receive() -> Message:
        with contextlib.suppress(Unavailable):
            return unread.pop() if unread else await frontend.call("receive", number)
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        # What is sure to be followed at once shares the trip of what follows.
        is_start = message["type"] == "http.response.start"
        is_end = message["type"] == "http.response.body" and not message.get(
            "more_body"
        )
        held.append(message)
        if not (is_start or (is_end and held[0].get("trailers"))):
            messages = held[:]
            held[:] = []
            with contextlib.suppress(Unavailable):
                await frontend.call("send", number, messages)

    async def run() -> None:
        try:
            await app(scope, receive, send)
        except Exception:
            logger.exception("the request failed with an unexpected error")

    _running.add(task := asyncio.create_task(run(), context=contextvars.Context()))
    task.add_done_callback(_running.discard)
    try:
        await asyncio.shield(task)
    finally:
        # Otherwise it goes on, as a load does that its caller no longer waits for.
        if scope[CANCELS]:
            task.cancel()
