"""One gRPC call over ASGI, which is also the `context` that its method receives."""

import time
from collections.abc import Sequence
from typing import Any, NoReturn

import grpc
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import Buffer

from ...core.errors import Abandoned, InvalidRequest, TooLarge
from ...serving.admission import Permit, unrouted_admission
from ...serving.memory import Transfer
from ..compression import inflate_request
from ..context import HAS_WHOLE_BODY, PIECES
from ..http.bodies import PART_BYTES, replaying, send_in_parts
from . import wire
from .status import CallError

_Metadata = Sequence[tuple[Any, Any]]

_HEADERS = [
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
]
_HEAD = {
    "type": "http.response.start",
    "status": 200,
    "headers": _HEADERS,
    "trailers": True,
}
_OK = wire.write_status(grpc.StatusCode.OK, "")


class Call:
    """Reads the request's messages, and writes the response's messages and status.

    The methods from `invocation_metadata` on are those of `grpc.aio.ServicerContext`
    that MLServer's servicers and interceptors use. `max_message_bytes` is MLServer's
    `grpc_max_message_length`, which applies in both directions, besides our size limit.
    """

    # Most calls never change these.
    _headers = wire.CallHeaders((), b"identity", None)
    _deadline: float | None = None  # On `time.monotonic`.
    _reader: wire.MessageReader | None = None
    _is_request_complete = False
    _is_head_sent = False
    _is_body_sent = False
    _is_unary = False
    _is_cut_short = False
    # A method stores this here, to hold the memory of a large reply until it is sent.
    reply_permit: Permit | None = None
    _code: grpc.StatusCode | None = None
    _details = ""
    _trailing_metadata: _Metadata = ()

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, max_message_bytes: int
    ) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self.method: str = scope["path"]
        self._max_message_bytes = max_message_bytes
        self._limit = min(max_request_bytes(), max_message_bytes)

    def set_headers(self, headers: wire.CallHeaders) -> None:
        self._headers = headers
        if headers.timeout_seconds is not None:
            self._deadline = time.monotonic() + headers.timeout_seconds

    async def read_only_message(self) -> Buffer:
        """Reads the message of a method that takes a single request."""
        self._is_unary = True
        if HAS_WHOLE_BODY in self._scope:
            event = await self._receive()
            if whole := wire.whole_message(event.get("body", b""), self._limit):
                # A small request usually arrives in one piece.
                return whole
            self._feed(event)
        message = await self.read_message()
        if message is None or await self.read_message() is not None:
            got = "none" if message is None else "more"
            details = f"expected one message in the request, got {got}"
            raise CallError(grpc.StatusCode.UNIMPLEMENTED, details)
        return message

    async def read_message(self) -> Buffer | None:
        """Returns the next message, inflated if it was compressed, or None after the
        last.
        """
        self._reader = self._reader or wire.MessageReader(self._limit)
        reader = self._reader
        # The reader joins a message once it is complete, which is its only copy.
        self._scope[PIECES] = True
        try:
            # Between the messages of a stream, a client may pause as long as it likes.
            while not (
                self._is_unary or reader.buffered_bytes or self._is_request_complete
            ):
                self._feed(await self._receive())
            complete = reader.next_message() or await self._read_rest(reader)
        except wire.MessageTooLong:
            raise self._too_large() from None
        if complete is None:
            return None
        message, is_compressed = complete
        return await self._inflate(message) if is_compressed else message

    async def _read_rest(
        self, reader: wire.MessageReader
    ) -> tuple[Buffer, bool] | None:
        """Reads the rest of a message.

        Until it is complete, its bytes belong to no model.
        """
        if not self._is_request_complete:
            with (
                Permit(unrouted_admission()) as permit,
                Transfer(permit.release) as transfer,
            ):
                permit.charge(reader.buffered_bytes)
                while not self._is_request_complete:
                    size = self._feed(await self._receive())
                    transfer.progress(size)
                    permit.charge(size)
                    if complete := reader.next_message():
                        return complete
        if reader.buffered_bytes:
            details = "the request ends in the middle of a message"
            raise CallError(grpc.StatusCode.INTERNAL, details)
        return None

    async def write_message(self, message: bytes, is_last: bool) -> None:
        if len(message) > self._max_message_bytes:
            details = self._over_mlserver_limit("the response's message")
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        if not self._is_head_sent:
            self._is_head_sent = True
            await self._send(_HEAD)
        if len(message) <= PART_BYTES and is_last:
            self._is_body_sent = True
            body = wire.with_prefix(message)
            await self._send({"type": "http.response.body", "body": body})
            return
        self._is_cut_short = True
        prefix = wire.prefix_of(message)
        with Transfer(self.release_reply):
            await self._send(
                {"type": "http.response.body", "body": prefix, "more_body": True}
            )
        await send_in_parts(self._send, message, self.release_reply, more_body=True)
        self._is_cut_short = False

    async def pass_on(self, app: ASGIApp, message: Buffer) -> NoReturn:
        """Has another gRPC application answer a call whose only message was read
        already.
        """
        self._is_cut_short = True
        body = wire.with_prefix(bytes(message))
        await app(self._scope, replaying(body, self._receive), self._send)
        await self.abort(grpc.StatusCode.OK)

    def release_reply(self) -> None:
        if self.reply_permit:
            self.reply_permit.release()

    async def finish(self) -> None:
        """Send the status. Without any message, it goes into the headers."""
        if self._is_cut_short:
            return  # The server resets a stream that is left unfinished.
        status = wire.write_status(self._code, self._details) if self._code else _OK
        trailers = [*status, *wire.write_metadata(self._trailing_metadata)]
        if not self._is_head_sent:
            await self._send(
                _HEAD | {"headers": _HEADERS + trailers, "trailers": False}
            )
        if not self._is_body_sent:
            await self._send({"type": "http.response.body"})
        if self._is_head_sent:
            await self._send({"type": "http.response.trailers", "headers": trailers})

    def _feed(self, event: Message) -> int:
        """Returns how many bytes came."""
        if event["type"] != "http.request":
            raise Abandoned.by_caller()
        self._reader = self._reader or wire.MessageReader(self._limit)
        pieces = event.get(PIECES) or [event.get("body", b"")]
        for piece in pieces:
            self._reader.feed(piece)
        self._is_request_complete = not event.get("more_body")
        return sum(map(len, pieces))

    async def _inflate(self, message: Buffer) -> bytes:
        if self._headers.encoding == b"identity":
            details = "a message is compressed, but the call has no grpc-encoding"
            raise CallError(grpc.StatusCode.INTERNAL, details)
        if self._headers.encoding not in (b"gzip", b"deflate"):
            got = self._headers.encoding.decode("latin-1")
            details = f"expected gzip or deflate as grpc-encoding, got {got!r:.40}"
            raise CallError(grpc.StatusCode.UNIMPLEMENTED, details)
        try:
            inflated = await inflate_request(message, "message")
        except InvalidRequest as error:
            raise CallError(grpc.StatusCode.INTERNAL, str(error)) from None
        if len(inflated) > self._limit:
            raise self._too_large()
        return inflated

    def _too_large(self) -> TooLarge:
        is_ours = self._limit == max_request_bytes()
        describe = over_limit if is_ours else self._over_mlserver_limit
        return TooLarge(describe("the request's message"))

    def _over_mlserver_limit(self, what: str) -> str:
        limit = f"{self._max_message_bytes} bytes (grpc_max_message_length)"
        return f"{what} is over the limit of {limit}"

    def invocation_metadata(self) -> tuple[wire.Metadatum, ...]:
        return self._headers.metadata

    def time_remaining(self) -> float | None:
        if self._deadline is None:
            return None
        return max(0, self._deadline - time.monotonic())

    def peer(self) -> str:
        host, port = self._scope["client"] or ("", 0)
        return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"

    def trailing_metadata(self) -> _Metadata:
        return tuple(wire.Metadatum(*pair) for pair in self._trailing_metadata)

    def set_trailing_metadata(self, metadata: _Metadata) -> None:
        self._trailing_metadata = metadata

    def code(self) -> grpc.StatusCode | None:
        return self._code

    def set_status(self, code: grpc.StatusCode, details: str) -> None:
        """Keeps only the first status, which is the cause.

        A later one is a consequence.
        """
        if self._code is None:
            self._code = code
            self._details = details

    async def abort(
        self,
        code: grpc.StatusCode,
        details: str = "",
        trailing_metadata: _Metadata = (),
    ) -> NoReturn:
        self.set_status(code, details)
        self._trailing_metadata = trailing_metadata or self._trailing_metadata
        raise grpc.aio.AbortError(details)
