"""One request and its response, as an ASGI application sees them."""

import abc
import asyncio
import contextvars
import logging
import urllib.parse

from starlette.types import Message, Scope

from ...core.logs import logger, printable
from ..context import CANCELS, HAS_WHOLE_BODY, PIECES
from .connection import Connection

# The same logger and format as in stock mode, so that logging settings apply to both.
_access_logger = logging.getLogger("uvicorn.access")
_FAILURE = b'{"error":"the server failed; the log has the traceback"}'


class Exchange(abc.ABC):
    """Buffers the request's body for `receive`, and runs the application in a task.

    A subclass implements `send` for its version of HTTP. Once the client has left,
    `send` does nothing and `receive` reports the disconnect.
    """

    buffered_bytes = 0
    has_whole_body = False
    _is_body_delivered = False
    is_head_sent = False
    # The response is complete, or the client has left.
    is_finished = False
    # The "http.response.start" message is held until the first part of the body.
    _start: Message
    _changed: asyncio.Event | None = None

    def __init__(self, connection: Connection, scope: Scope) -> None:
        self.scope = scope
        self._connection = connection
        self._state = connection.state
        self._chunks: list[bytes] = []

    @abc.abstractmethod
    async def send(self, message: Message) -> None: ...

    @abc.abstractmethod
    def _want_more(self) -> None:
        """The application has read all that has come, and is about to wait."""

    def _on_body_read(self) -> None:  # noqa: B027 (HTTP/2 never stops reading)
        """The application has read the last of the body."""

    @abc.abstractmethod
    def _abort(self) -> None:
        """Show the client that the response is incomplete."""

    def start(self) -> None:
        # An empty context, so that no request inherits the id of an earlier one.
        self._task = asyncio.Task(
            self._run(),
            loop=self._connection.loop,
            name="request",
            context=contextvars.Context(),
        )

    def add_body(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
            self.buffered_bytes += len(data)
        if self._changed:
            self.wake()

    def end_body(self) -> None:
        self.has_whole_body = True
        if self._changed:
            self.wake()

    def disconnect(self) -> None:
        if not self.is_finished:
            self._finish()
            if self.scope[CANCELS] and hasattr(self, "_task"):
                self._task.cancel()

    def wake(self) -> None:
        """Let a waiting `receive` or `send` look at the state again."""
        if changed := self._changed:
            self._changed = None
            changed.set()

    async def receive(self) -> Message:
        while not self.is_finished:
            if self._chunks or (self.has_whole_body and not self._is_body_delivered):
                pieces = self._chunks
                self._chunks = []
                self.buffered_bytes = 0
                is_last = self.has_whole_body
                self._is_body_delivered = is_last
                if is_last:
                    self._on_body_read()
                event: Message = {"type": "http.request", "more_body": not is_last}
                if PIECES in self.scope:
                    event[PIECES] = pieces
                else:
                    event["body"] = b"".join(pieces)
                return event
            self._want_more()
            await self._wait()
        return {"type": "http.disconnect"}

    async def _wait(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _finish(self) -> None:
        self.is_finished = True
        self._chunks = []
        if self._changed:
            self.wake()

    def _log_access(self) -> None:
        scope = self.scope
        target = urllib.parse.quote(scope["path"], errors="replace")
        if query := scope["query_string"]:
            target += "?" + printable(query.decode(errors="replace"))
        _access_logger.info(
            '%s - "%s %s HTTP/%s" %d',
            "{}:{}".format(*scope["client"]) if scope["client"] else "",
            *(scope["method"], target, scope["http_version"], self._start["status"]),
        )

    async def _run(self) -> None:
        self._state.tasks.add(self._task)
        if self.has_whole_body:
            self.scope[HAS_WHOLE_BODY] = True
        try:
            try:
                await self._state.app(self.scope, self.receive, self.send)
            except Exception:
                logger.exception("the request failed with an unexpected error")
            if not (self.is_finished or self.is_head_sent):
                await self._send_failure()
        finally:
            self._state.tasks.discard(self._task)
            # A cancelled task refers back to us, in a cycle that would hold the body.
            del self._task
            if not self.is_finished:
                self._finish()
                self._abort()

    async def _send_failure(self) -> None:
        headers = [(b"content-type", b"application/json")]
        headers.append((b"content-length", b"%d" % len(_FAILURE)))
        await self.send(
            {"type": "http.response.start", "status": 500, "headers": headers}
        )
        await self.send({"type": "http.response.body", "body": _FAILURE})
