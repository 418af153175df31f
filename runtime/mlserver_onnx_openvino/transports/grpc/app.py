"""gRPC as an ASGI application, for an HTTP/2 server that can send trailers."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError
from starlette.types import Receive, Scope, Send

from np_gzip_core.streams import Buffer

from ...core.errors import RequestError
from ...core.logs import logger, printable
from ..context import CANCELS
from ..http.bodies import JSON, send_body
from . import wire
from .call import Call
from .status import CODES, CallError

# The prefix of a message cannot announce more than this.
_MAX_MESSAGE_BYTES = 2**32 - 1
_NOT_GRPC = b'{"error":"this port takes gRPC: POST application/grpc over HTTP/2"}'


class _CallDetails(NamedTuple):
    method: str
    invocation_metadata: Sequence[Any]


class GrpcApp:
    """Runs grpc.aio's method handlers and interceptors, in place of `grpc.aio.server`.

    `on_refusal` is told of each call that is refused for its size or its pace, since
    its method may never see it.
    """

    def __init__(
        self,
        handlers: Iterable[grpc.GenericRpcHandler],
        interceptors_for: Callable[[str], Sequence[grpc.aio.ServerInterceptor]],
        max_message_bytes: int | None,
        on_refusal: Callable[[Call, RequestError], None],
    ) -> None:
        self._handlers = list(handlers)
        self._interceptors_for = interceptors_for
        self._max_message_bytes = max_message_bytes or _MAX_MESSAGE_BYTES
        self._on_refusal = on_refusal
        # The handlers of methods that have no interceptors, by method.
        self._direct: dict[str, Any] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, receive, send, self._max_message_bytes)
        scope[CANCELS] = True
        try:
            headers = wire.read_headers(tuple(scope["headers"]))
            if not headers or scope["method"] != "POST" or scope["http_version"] != "2":
                # The status is not 200, so that other kinds of client see a failure.
                await send_body(send, 415, [JSON], _NOT_GRPC)
                return
            call.set_headers(headers)
            if headers.timeout_seconds is None:
                await self._run(call)
            else:
                await self._run_within(headers.timeout_seconds, call)
        except Exception as error:
            self._set_failure(call, error)
        finally:
            if call.reply_permit:
                call.reply_permit.release()
        await call.finish()

    async def _find_handler(self, call: Call) -> Any:
        interceptors = self._interceptors_for(call.method)
        details = _CallDetails(call.method, call.invocation_metadata())
        handler = await intercept(interceptors, self._look_up, details)
        if handler is None:
            message = f"there is no method {call.method!r:.200}"
            raise CallError(grpc.StatusCode.UNIMPLEMENTED, message)
        if not interceptors:
            self._direct[call.method] = handler
        return handler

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
        handler = self._direct.get(call.method) or await self._find_handler(call)
        request: Any
        if handler.request_streaming:
            request = self._requests(call, handler)
        else:
            request = _deserialise(handler, await call.read_only_message())
        serialise = handler.response_serializer or bytes
        if handler.response_streaming:
            responses = (handler.unary_stream or handler.stream_stream)(request, call)
            try:
                async for response in responses:
                    await call.write_message(serialise(response), is_last=False)
            finally:
                await responses.aclose()
        else:
            method = handler.unary_unary or handler.stream_unary
            response = await method(request, call)
            # Free the request now, as the client may be slow to take the response.
            del request
            await call.write_message(serialise(response), is_last=True)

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


async def intercept(
    interceptors: Sequence[grpc.aio.ServerInterceptor], look_up: Any, details: Any
) -> Any:
    """The handler that `look_up` finds, as wrapped by each interceptor in turn."""
    for interceptor in reversed(interceptors):
        look_up = functools.partial(interceptor.intercept_service, look_up)
    return await look_up(details)


def _deserialise(handler: Any, message: Buffer) -> Any:
    if handler.request_deserializer is None:
        return message
    try:
        return handler.request_deserializer(bytes(message))
    except DecodeError:
        details = "the message is not of the type that the method takes"
        raise CallError(grpc.StatusCode.INTERNAL, details) from None
