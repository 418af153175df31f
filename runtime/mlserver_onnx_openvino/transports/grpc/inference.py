"""gRPC's ModelInfer, from the request's bytes to the response's."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import Buffer

from ...core.errors import Abandoned, RequestError, TooLarge
from ...protocols import v2_grpc
from ...protocols.grpc_codec import GrpcCodec
from ...serving.handle import ModelHandle
from ..context import ServerContext
from ..headers import ID_HEADERS, REQUEST_ID, header_safe
from ..steps import delay_refusal, report_failure, respond
from .status import CODES, status_details

SERVICE = "inference.GRPCInferenceService"
METHOD = f"/{SERVICE}/ModelInfer"


class ModelInfer:
    """A unary method that works with any server that gives grpc.aio's `context`.

    It has no (de)serialisers, so that large tensors are not copied by protobuf.
    `fallback` is MLServer's own method, which answers for other runtimes' models.
    """

    def __init__(
        self, server: ServerContext, fallback: Callable[[Any, Any], Awaitable[Any]]
    ) -> None:
        self._server, self._fallback = server, fallback

    async def call(self, message: Buffer, context: Any) -> bytes:
        server, started = self._server, time.monotonic()
        codec, code = GrpcCodec(_request_id(context)), grpc.StatusCode.CANCELLED
        handle = error = None
        try:
            try:
                name, version = codec.open(message)
                if len(message) > max_request_bytes():
                    raise TooLarge(over_limit("the request's message"))
                server.refuse_if_draining()
                if handle := server.models.handle_for(name, version):
                    reply = await self._answer(handle, codec, len(message), context)
                else:
                    response = await self._fallback(v2_grpc.parse(message), context)
                    reply = response.SerializeToString()
                code = grpc.StatusCode.OK
                return reply
            except grpc.aio.AbortError:
                code = context.code()
                raise
            except Exception as fault:
                error = report_failure(handle, codec.id, fault, started)
            code = CODES[error.status]
            await delay_refusal(handle, error)
            trailers = ((REQUEST_ID, header_safe(codec.id)),)
            await context.abort(code, status_details(error), trailers)
            raise error  # Not reached, because `abort` raises.
        except asyncio.CancelledError:
            if handle and not error:
                report_failure(handle, codec.id, Abandoned.by_caller(), started)
            raise
        finally:
            seconds = time.monotonic() - started
            server.metrics.grpc(code.name, seconds)
            if handle:
                ok = code is grpc.StatusCode.OK
                server.metrics.model(name, version, ok, seconds)

    def report_refusal(self, context: Any, error: RequestError) -> None:
        """Account for a call that the server refused before it had read the message."""
        identifier = GrpcCodec(_request_id(context)).id
        report_failure(None, identifier, error, time.monotonic())
        context.set_trailing_metadata(((REQUEST_ID, header_safe(identifier)),))
        if context.method == METHOD:
            self._server.metrics.grpc(CODES[error.status].name, 0)

    async def _answer(
        self, handle: ModelHandle, codec: GrpcCodec, size: int, context: Any
    ) -> bytes:
        remaining = context.time_remaining()
        deadline = math.inf if remaining is None else time.monotonic() + remaining
        with handle.acquire(size) as permit:
            reply = await respond(handle, codec, permit, deadline)
        identifier = header_safe(codec.id)
        events = self._server.event_headers(handle.interface.name)
        context.set_trailing_metadata(
            (*events, *[(key, identifier) for key in ID_HEADERS])
        )
        return reply


def _request_id(context: Any) -> str | None:
    for key, value in context.invocation_metadata():
        if key == REQUEST_ID:
            return str(value)
    return None
