"""gRPC as an ASGI application, for an HTTP/2 server that can send trailers."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError
from starlette.types import Receive, Scope, Send

from np_gzip_core.streams import Buffer

from ...core.errors import RequestError
from ...core.logs import logger, printable
from ..http.bodies import JSON, send_body
from .call import Call
from .status import CODES, CallError

_CONTENT_TYPE = re.compile(rb"application/grpc(\+proto)?\s*(;.*)?", re.IGNORECASE)
_NOT_GRPC = b'{"error":"this port takes gRPC: POST application/grpc over HTTP/2"}'


class _CallDetails(NamedTuple):
    method: str
    invocation_metadata: Sequence[Any]


class GrpcApp:
    """Runs grpc.aio's method handlers and interceptors, in place of `grpc.aio.server`.

    The server has to cancel a call's task when its client leaves. `on_refusal` is told
    of each call that is refused for its size, since its method may never see it.
    """

    def __init__(
        self,
        handlers: Iterable[grpc.GenericRpcHandler],
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
        max_message_bytes: int | None = None,
        on_refusal: Callable[[Call, RequestError], None] = lambda *_: None,
    ) -> None:
        self._handlers, self._max_message_bytes = list(handlers), max_message_bytes
        self._on_refusal = on_refusal
        self._find_handler: Any = self._look_up
        for interceptor in reversed(interceptors):
            self._find_handler = functools.partial(
                interceptor.intercept_service, self._find_handler
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if status := _http_refusal(scope, headers.get(b"content-type", b"")):
            await send_body(send, status, [JSON], _NOT_GRPC)
            return
        call = Call(scope, receive, send, self._max_message_bytes)
        try:
            call.read_headers(headers)
            if (seconds := call.time_remaining()) is None:
                await self._run(call)
            else:
                await self._run_within(seconds, call)
        except Exception as error:
            self._set_failure(call, error)
        await call.finish()

    async def _look_up(self, details: _CallDetails) -> Any:
        for handlers in self._handlers:
            if handler := handlers.service(details):
                return handler
        return None

    async def _run_within(self, seconds: float, call: Call) -> None:
        try:
            async with asyncio.timeout(seconds) as deadline:
                await self._run(call)
        except TimeoutError:
            if not deadline.expired():
                raise
            call.set_status(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")

    async def _run(self, call: Call) -> None:
        details = _CallDetails(call.method, call.invocation_metadata())
        handler = await self._find_handler(details)
        if handler is None:
            message = f"there is no method {call.method!r:.200}"
            raise CallError(grpc.StatusCode.UNIMPLEMENTED, message)
        request: Any
        if handler.request_streaming:
            request = self._requests(call, handler)
        else:
            request = _deserialise(handler, await _only_message(call))
        serialise = handler.response_serializer or bytes
        if handler.response_streaming:
            responses = (handler.unary_stream or handler.stream_stream)(request, call)
            try:
                async for response in responses:
                    await call.write_message(serialise(response))
            finally:
                await responses.aclose()
        else:
            response = await (handler.unary_unary or handler.stream_unary)(
                request, call
            )
            await call.write_message(serialise(response))

    async def _requests(self, call: Call, handler: Any) -> AsyncIterator[Any]:
        try:
            while (message := await call.read_message()) is not None:
                yield _deserialise(handler, message)
        except (CallError, RequestError) as error:
            # The method would report this as an error of its own, with another status.
            self._set_failure(call, error)
            raise

    def _set_failure(self, call: Call, error: Exception) -> None:
        if call.code() is not None:
            return
        if isinstance(error, CallError):
            call.set_status(error.code, str(error))
        elif isinstance(error, RequestError):
            call.set_status(CODES[error.status], str(error))
            self._on_refusal(call, error)
        else:
            logger.error("%s failed", printable(call.method), exc_info=error)
            details = f"Unexpected {type(error).__name__}: {error}"
            call.set_status(grpc.StatusCode.UNKNOWN, details)


def _http_refusal(scope: Scope, content_type: bytes) -> int | None:
    """A status that is not 200, so that other kinds of client see a failure."""
    if scope["method"] != "POST":
        return 405
    if not _CONTENT_TYPE.fullmatch(content_type):
        return 415
    return None if scope["http_version"] == "2" else 505


async def _only_message(call: Call) -> Buffer:
    message = await call.read_message()
    if message is None or await call.read_message() is not None:
        got = "none" if message is None else "more"
        details = f"expected one message in the request, got {got}"
        raise CallError(grpc.StatusCode.UNIMPLEMENTED, details)
    return message


def _deserialise(handler: Any, message: Buffer) -> Any:
    if handler.request_deserializer is None:
        return message
    try:
        return handler.request_deserializer(bytes(message))
    except DecodeError:
        details = "the message is not of the type that the method takes"
        raise CallError(grpc.StatusCode.INTERNAL, details) from None
