"""Has the main process's applications answer a request that came to a front end."""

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
    """The front end's side of a relay.

    The main process reads and writes at its own pace.
    """

    def __init__(self, main_process: Peer) -> None:
        self._main_process = main_process
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Receive, Send]] = {}

    async def forward(
        self, port: Port, scope: Scope, receive: Receive, send: Send
    ) -> None:
        relayed_scope = {**scope, CANCELS: False}
        scope[CANCELS] = True
        unread = [await receive()] if HAS_WHOLE_BODY in scope else []
        number = next(self._numbers)
        self._open[number] = receive, send
        try:
            await self._main_process.call("answer", port, number, relayed_scope, unread)
        finally:
            del self._open[number]

    async def receive(self, number: int) -> Message:
        if number not in self._open:
            return {"type": "http.disconnect"}
        return await self._open[number][0]()

    async def send(self, number: int, messages: list[Message]) -> None:
        if number in self._open:
            _, send = self._open[number]
            for message in messages:
                await send(message)


async def answer(
    app: ASGIApp, frontend: Peer, number: int, scope: Scope, unread: list[Message]
) -> None:
    """The main process's side of a relay. It is cancelled when the client leaves."""
    held: list[Message] = []

    async def receive() -> Message:
        with contextlib.suppress(Unavailable):
            return unread.pop() if unread else await frontend.call("receive", number)
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        # Some messages are always followed at once by another: the start of a response,
        # and a last body before trailers. Those wait, so that both go in one call.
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

    task = asyncio.create_task(run(), context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    try:
        await asyncio.shield(task)
    finally:
        # Otherwise the task goes on, as a model load does when its caller has left.
        if scope[CANCELS]:
            task.cancel()
