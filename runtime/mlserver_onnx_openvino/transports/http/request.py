"""The reading and writing of one HTTP request on an inference route."""

import asyncio
import contextlib
import functools

from starlette.types import Receive, Scope, Send

from ...core.errors import Abandoned, InvalidRequest, RequestError
from ...core.logs import request_id
from ...protocols.rest_codec import RestCodec
from ...protocols.v2_rest import HEADER_LENGTH
from ...serving.admission import Permit
from ...serving.handle import ModelHandle
from ..compression import inflate_request
from ..context import EventHeaders
from ..headers import ID_HEADERS, REQUEST_ID, header_safe
from . import bodies
from .bodies import HeaderList
from .disconnects import MonitoredRequest

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_REQUEST_ID, _ID_HEADERS = REQUEST_ID.encode(), [key.encode() for key in ID_HEADERS]
_BINARY = (b"content-type", b"application/octet-stream")
_EVENTS = (b"content-type", b"text/event-stream; charset=utf-8")
# How long a refusal waits for the start of a body, in which to look for the id.
_PEEK_SECONDS = 0.05


class HttpRequest:
    """Reads the body into `codec`, and sends a reply, events or an error."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        client: MonitoredRequest,
        action: str,
    ) -> None:
        self._headers = headers = dict(scope["headers"])
        self._receive, self._send, self._client = receive, send, client
        self._chunks: list[bytes] = []
        self._has_reply_started = False
        given_id = headers.get(_REQUEST_ID)
        self.codec = RestCodec(action, given_id and given_id.decode(errors="replace"))

    async def read(self, handle: ModelHandle, permit: Permit) -> None:
        is_compressed = bodies.is_compressed(self._headers)
        json_length = self._json_length()

        def on_chunk(size: int) -> None:
            self._client.silent_ticks = 0
            permit.charge(size)

        body = await bodies.read_body(
            self._receive, self._headers, self._chunks, on_chunk
        )
        self._client.has_body = True
        if is_compressed:
            body = await inflate_request(body, "body", handle.threads)
            permit.charge(len(body))
        self.codec.set_body(body, json_length)

    async def find_id(self) -> None:
        """After a failure, look for the id in whatever has arrived of the body."""
        # A refusal may be delayed, and must not hold on to the body meanwhile.
        chunks, self._chunks = self._chunks, []
        self.codec.drop_body()
        if self.codec.is_parsed:
            return
        if not chunks and b"expect" not in self._headers:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PEEK_SECONDS):
                    chunks.append((await self._receive()).get("body", b""))
        self.codec.guess_id(b"".join(chunks[:1]))

    def coding_for(self, body: bytes) -> bytes | None:
        accepted = self._headers.get(b"accept-encoding")
        if not accepted or len(body) < bodies.SMALLEST_COMPRESSED:
            return None
        return bodies.preferred_coding(accepted)

    async def send_reply(
        self,
        body: bytes,
        json_length: int | None,
        coding: bytes | None,
        events: EventHeaders,
    ) -> None:
        headers = [bodies.JSON]
        if json_length is not None:
            headers = [_BINARY, (_HEADER_LENGTH, b"%d" % json_length)]
        if coding:
            headers += [(b"content-encoding", coding), (b"vary", b"Accept-Encoding")]
        self._has_reply_started = True
        await bodies.send_body(self._send, 200, headers + self._ids(events), body)

    async def send_event(self, body: bytes, events: EventHeaders) -> None:
        if not self._has_reply_started:
            self._has_reply_started = True
            headers = [_EVENTS, *self._ids(events)]
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": headers}
            )
        event = b"data: %b\n\n" % body
        await self._send(
            {"type": "http.response.body", "body": event, "more_body": True}
        )

    async def end_events(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})

    async def send_error(self, error: RequestError) -> None:
        # The access log is written as the reply is sent, and should have the id too.
        request_id.set(self.codec.id)
        body = bodies.error_body(error, id=self.codec.id)
        if self._has_reply_started:
            # The status has been sent, so the error becomes the stream's last event.
            await self.send_event(body, ())
            await self.end_events()
            return
        self._has_reply_started = True
        headers = bodies.error_headers(error)
        headers.append((_REQUEST_ID, header_safe(self.codec.id).encode()))
        await bodies.send_body(self._send, error.status, headers, body)

    async def close_connection(self) -> None:
        if not self._has_reply_started:
            request_id.set(self.codec.id)
            headers = [(b"connection", b"close")]
            await bodies.send_body(self._send, Abandoned.status, headers, b"")

    def _ids(self, events: EventHeaders) -> HeaderList:
        identifier = header_safe(self.codec.id).encode()
        return [*_as_bytes(events), *[(key, identifier) for key in _ID_HEADERS]]

    def _json_length(self) -> int | None:
        text = self._headers.get(_HEADER_LENGTH)
        if text is not None and not (text.isdigit() and len(text) < 19):
            raise InvalidRequest(
                f"expected a number as {HEADER_LENGTH}, got "
                f"{text.decode('latin-1')!r:.40}"
            )
        return None if text is None else int(text)


@functools.lru_cache(256)
def _as_bytes(headers: EventHeaders) -> HeaderList:
    return [(key.encode(), value.encode()) for key, value in headers]
