"""gRPC's ModelInfer, from the request's bytes to the response's."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from np_gzip_core.limits import max_request_bytes, over_limit
from np_gzip_core.streams import Buffer

from ...core.caller import current_caller
from ...core.errors import Abandoned, RequestError, TimedOut, TooLarge
from ...protocols.v2 import grpc as v2_grpc
from ...protocols.v2.grpc_codec import GrpcCodec
from ...serving.admission import Permit
from ..context import ServerContext
from ..headers import REQUEST_ID, error_id_header, reply_headers
from ..http.bodies import PART_BYTES
from ..steps import delay_refusal, report_failure, respond
from .call import Call
from .callers import grpc_caller
from .status import CODES, status_details

SERVICE = "inference.GRPCInferenceService"
METHOD = f"/{SERVICE}/ModelInfer"
_REQUEST_ID = REQUEST_ID.decode()
# The event loop counts whole milliseconds, so its timers may fire a little early.
_TIMER_SLACK_SECONDS = 0.005


class ModelInfer:
    """A unary method that works with any server that gives grpc.aio's `context`.

    It has no (de)serialisers, so that large tensors are not copied by protobuf.
    `fallback` is MLServer's own method, which answers for other runtimes' models.
    Without one, calls for those must not come here.
    """

    def __init__(
        self,
        server: ServerContext,
        fallback: Callable[[Any, Any], Awaitable[Any]] | None = None,
    ) -> None:
        self._server = server
        self._fallback = fallback

    async def call(self, message: Buffer, context: Any) -> bytes:
        server = self._server
        started = time.monotonic()
        codec = GrpcCodec(_request_id(context))
        code = "CANCELLED"
        handle = None
        error = None
        try:
            try:
                name, version = codec.open(message)
                if len(message) > max_request_bytes():
                    raise TooLarge(over_limit("the request's message"))
                server.refuse_if_draining()
                if handle := server.models.handle_for(name, version):
                    seconds = context.time_remaining()
                    deadline = (
                        math.inf if seconds is None else time.monotonic() + seconds
                    )
                    if handle.needs_caller:
                        codec.caller = grpc_caller(context)
                    with handle.acquire(len(message)) as permit:
                        reply = await respond(handle, codec, permit, deadline)
                        if len(reply) > PART_BYTES:
                            _hold_until_sent(permit.hand_over(len(reply)), context)
                    headers = reply_headers(codec.id, server.event_headers(name))
                    context.set_trailing_metadata(_as_metadata(headers, context))
                else:
                    assert self._fallback
                    current_caller.set(grpc_caller(context))
                    response = await self._fallback(v2_grpc.parse(message), context)
                    reply = response.SerializeToString()
                code = "OK"
                return reply
            except grpc.aio.AbortError:
                code = context.code().name
                raise
            except Exception as fault:
                # A queue gives up on a request at the caller's deadline too.
                is_late = isinstance(fault, TimedOut) and _is_past_deadline(context)
                cause = Abandoned.by_caller() if is_late else fault
                error = report_failure(handle, codec.id, cause, started)
            status = (
                grpc.StatusCode.DEADLINE_EXCEEDED if is_late else CODES[error.status]
            )
            code = status.name
            await delay_refusal(handle, error)
            trailers = _as_metadata([error_id_header(codec.id)], context)
            await context.abort(status, status_details(error), trailers)
            raise error  # Not reached, because `abort` raises.
        except asyncio.CancelledError:
            if handle and not error:
                report_failure(handle, codec.id, Abandoned.by_caller(), started)
            raise
        finally:
            key = (None, code, name, version) if handle else (None, code, None, None)
            server.metrics.record(key, time.monotonic() - started)

    def report_refusal(self, context: Call, error: RequestError) -> None:
        """Account for a call that the server refused before it had read the message."""
        identifier = GrpcCodec(_request_id(context)).id
        report_failure(None, identifier, error, time.monotonic())
        context.set_trailing_metadata((error_id_header(identifier),))
        if context.method == METHOD:
            self._server.metrics.record((None, CODES[error.status].name, None, None), 0)


def _is_past_deadline(context: Any) -> bool:
    seconds: float | None = context.time_remaining()
    return seconds is not None and seconds < _TIMER_SLACK_SECONDS


def _hold_until_sent(permit: Permit, context: Any) -> None:
    if isinstance(context, Call):
        context.reply_permit = permit
    else:
        context.add_done_callback(lambda _: permit.release())


def _as_metadata(headers: list[tuple[bytes, bytes]], context: Any) -> Sequence[Any]:
    """Converts headers for grpcio, which wants text. Our own server takes the bytes."""
    if isinstance(context, Call):
        return headers
    return tuple((key.decode(), value.decode()) for key, value in headers)


def _request_id(context: Any) -> str | None:
    identifier: str | None = dict(context.invocation_metadata()).get(_REQUEST_ID)
    return identifier
