"""The reading and writing of one HTTP request on an inference route."""

import abc
import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Generic, TypeVar

from starlette.types import Receive, Scope, Send

from ...core.caller import Caller
from ...core.errors import Abandoned, InvalidRequest, RequestError
from ...core.logs import request_id
from ...core.threads import WorkerThreads
from ...protocols.codec import INLINE_BYTES, HttpCodec, RestBody
from ...protocols.v2.rest import HEADER_LENGTH
from ...protocols.v2.rest_codec import RestCodec
from ...serving.admission import Permit
from ...serving.handle import ModelHandle
from ..compression import inflate_request
from ..context import CANCELS, HAS_WHOLE_BODY, EventHeaders
from ..headers import REQUEST_ID, error_id_header, http_caller, reply_headers
from . import bodies

Codec = TypeVar("Codec", bound=HttpCodec)

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_BINARY = (b"content-type", b"application/octet-stream")
_EVENTS = (b"content-type", b"text/event-stream; charset=utf-8")
# How long a refusal waits for the start of a body, in which to look for the id.
_PEEK_SECONDS = 0.05


class HttpRequest(abc.ABC, Generic[Codec]):
    """Reads a body, and sends a reply, events or an error, in some protocol."""

    # This is for the metrics. It is set once the outcome is known.
    status: int | None = None
    _has_reply_started = False
    # If the server does not cancel tasks itself, this task waits for the client to
    # leave.
    listener: asyncio.Task[None] | None = None

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        new_codec: Callable[[str | None], Codec],
    ) -> None:
        self._scope = scope
        self._receive = receive
        self._headers = dict(scope["headers"])
        self._send = send
        self._chunks: list[bytes] = []
        self._has_whole_body = HAS_WHOLE_BODY in scope
        given_id = self._headers.get(REQUEST_ID)
        self.codec = new_codec(given_id and given_id.decode(errors="replace"))

    @abc.abstractmethod
    async def read(self, handle: ModelHandle, permit: Permit) -> None:
        """Get `codec` ready to decode, and enter the model's queue."""

    def caller(self) -> Caller:
        return http_caller(self._scope)

    async def read_body(self, permit: Permit, threads: WorkerThreads) -> bytes:
        headers = self._headers
        is_compressed = b"content-encoding" in headers and bodies.is_compressed(headers)
        if self._has_whole_body:
            bodies.take_chunk(await self._receive(), self._chunks, permit)
            body = self._chunks[0]
        else:
            body = await bodies.read_body(self._receive, headers, self._chunks, permit)
        if CANCELS in self._scope:
            self._scope[CANCELS] = True
        elif task := asyncio.current_task():
            self.listener = asyncio.create_task(_cancel_at_end(self._receive, task))
        if is_compressed:
            body = await inflate_request(body, "body", threads)
            permit.charge(len(body))
        return body

    def drop_body(self) -> None:
        self._chunks = []

    async def find_id(self, may_wait: bool) -> None:
        """Looks for the request's id in its body, after a failure."""
        # A refusal may be delayed, and must not hold on to the body meanwhile.
        self.drop_body()

    async def compress(
        self, body: bytes, handle: ModelHandle
    ) -> tuple[bytes, bytes | None]:
        """The body in a coding that the client accepts, and that coding's name."""
        coding = bodies.preferred_coding(self._headers.get(b"accept-encoding", b""))
        if coding is None:
            return body, None
        if len(body) <= INLINE_BYTES:
            return bodies.compress_body(body, coding), coding
        return await handle.threads.run(bodies.compress_body, body, coding), coding

    def send_reply(
        self,
        body: bytes,
        json_length: int | None,
        coding: bytes | None,
        events: EventHeaders,
        permit: Permit,
    ) -> Awaitable[None]:
        headers = reply_headers(self.codec.id, events)
        if json_length is None:
            reply_type = self.codec.reply_type
            headers.append((b"content-type", reply_type) if reply_type else bodies.JSON)
        else:
            headers += [_BINARY, (_HEADER_LENGTH, b"%d" % json_length)]
        if coding:
            headers += [(b"content-encoding", coding), (b"vary", b"Accept-Encoding")]
        self.status = 200
        self._has_reply_started = True
        if len(body) <= bodies.PART_BYTES:
            permit.release()
            return bodies.send_body(self._send, 200, headers, body)
        self.drop_body()
        permit.leave_queue(len(body))
        return self._send_large(headers, body, permit)

    async def _send_large(
        self, headers: bodies.HeaderList, body: bytes, permit: Permit
    ) -> None:
        headers.append((b"content-length", b"%d" % len(body)))
        await self._send(
            {"type": "http.response.start", "status": 200, "headers": headers}
        )
        await bodies.send_in_parts(self._send, body, permit.release)

    async def send_events(
        self,
        parts: AsyncGenerator[RestBody, None],
        events: EventHeaders,
        permit: Permit,
    ) -> None:
        """Sends a stream. The status waits for the first part, so an early error gets
        its own status.
        """
        async with contextlib.aclosing(parts):
            part = await anext(parts, None)
            self._has_reply_started = True
            headers = reply_headers(self.codec.id, events)
            reply_type = self.codec.reply_type
            headers.append((b"content-type", reply_type) if reply_type else _EVENTS)
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": headers}
            )
            while part:
                event, _ = part
                await bodies.send_in_parts(self._send, event, permit.release, True)
                part = await anext(parts, None)
        self.status = 200
        closing = self.codec.closing_events()
        await self._send({"type": "http.response.body", "body": closing})

    async def send_error(self, error: RequestError) -> None:
        # The access log is written as the reply is sent, and should have the id too.
        request_id.set(self.codec.id)
        if self._has_reply_started:
            # The status has been sent, so the error becomes the stream's last event.
            if event := self.codec.error_event(error):
                await self._send({"type": "http.response.body", "body": event})
            return
        self._has_reply_started = True
        headers = bodies.error_headers(error)
        headers.append(error_id_header(self.codec.id))
        await bodies.send_body(
            self._send, error.status, headers, self.codec.error_body(error)
        )

    async def close_connection(self, error: Abandoned) -> None:
        if not self._has_reply_started:
            request_id.set(self.codec.id)
            await bodies.send_closing(self._send, error)


class V2Request(HttpRequest[RestCodec]):
    """A request on `infer`, `generate` or one of their variants."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, action: str) -> None:
        super().__init__(scope, receive, send, functools.partial(RestCodec, action))

    async def read(self, handle: ModelHandle, permit: Permit) -> None:
        json_length = self._json_length() if _HEADER_LENGTH in self._headers else None
        self.codec.set_body(await self.read_body(permit, handle.threads), json_length)
        permit.enter_queue()

    def drop_body(self) -> None:
        super().drop_body()
        self.codec.drop_body()

    async def find_id(self, may_wait: bool) -> None:
        start = self._chunks[:1]
        self.drop_body()
        if self.codec.is_parsed:
            return
        if not start and self._has_whole_body:
            start.append((await self._receive()).get("body", b""))
        elif not start and may_wait and b"expect" not in self._headers:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PEEK_SECONDS):
                    start.append((await self._receive()).get("body", b""))
        self.codec.guess_id(b"".join(start))

    def _json_length(self) -> int:
        text = self._headers[_HEADER_LENGTH].strip()
        if not (text.isdigit() and len(text) < 19):
            raise InvalidRequest(
                f"expected a number as {HEADER_LENGTH}, got "
                f"{text.decode('latin-1')!r:.40}"
            )
        return int(text)


async def _cancel_at_end(receive: Receive, task: asyncio.Task[Any]) -> None:
    await receive()  # After the body, only a disconnect can come.
    task.cancel()
