"""The ASGI application behind the inference routes of our models."""

import asyncio
import time
from typing import Any, cast

from starlette.types import Receive, Scope, Send

from ...core.errors import Abandoned, RequestError, as_request_error
from ...serving.handle import ModelHandle
from ..context import ServerContext
from ..log_limiter import log_limiter
from ..steps import NO_MODEL, delay_refusal, report_failure, respond, respond_in_parts
from .bodies import MIN_COMPRESSED_BYTES
from .request import HttpRequest, V2Request
from .routes import Route
from .task_request import TaskRequest

# These keys of the scope hold the request's `Route`, and its `ModelHandle` or the error
# of the look-up. An error comes this way too, so that it gets an id and CORS headers.
# None means that the body names the model.
ROUTE = "openvino.route"
TARGET = "openvino.target"


class InferenceApp:
    """Answers the requests that `DispatchMiddleware` sends it, on the event loop."""

    def __init__(self, context: ServerContext, compress_replies: bool) -> None:
        self._context = context
        self._compress_replies = compress_replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route: Route = scope[ROUTE]
        target: ModelHandle | RequestError | None = scope[TARGET]
        started = time.monotonic()
        metrics = self._context.metrics
        request_type = TaskRequest if route.is_for_task else V2Request
        request: HttpRequest[Any] = request_type(scope, receive, send, route.action)
        name = None
        version = None
        metrics.rest_in_progress += 1
        try:
            if target is None:
                target = await self._find_model(cast(TaskRequest, request), route)
            if isinstance(target, ModelHandle):
                name = target.interface.name
                version = route.version
                await self._answer(target, request, started)
            else:
                await _fail(None, request, target, started)
        except asyncio.CancelledError:
            error = Abandoned.by_caller()
            if request.status is None:
                handle = target if isinstance(target, ModelHandle) else None
                report_failure(handle, request.codec.id, error, started)
            if not (request.listener and request.listener.done()):
                raise
            await request.close_connection(error)
        finally:
            if request.listener:
                request.listener.cancel()
            metrics.rest_in_progress -= 1
            key = (route.template, request.status or Abandoned.status, name, version)
            metrics.record(key, time.monotonic() - started)

    async def _find_model(
        self, request: TaskRequest, route: Route
    ) -> ModelHandle | RequestError:
        try:
            return await request.find_handle(self._context.models, route.name)
        except Exception as fault:
            return as_request_error(fault)

    async def _answer(
        self, handle: ModelHandle, request: HttpRequest[Any], started: float
    ) -> None:
        codec = request.codec
        events = self._context.event_headers(handle.interface.name)
        if handle.needs_caller:
            codec.caller = request.caller()
        try:
            with handle.reserve() as permit:
                await request.read(handle, permit)
                if codec.is_stream:
                    await request.send_events(
                        respond_in_parts(handle, codec, permit), events, permit
                    )
                    return
                body, json_length = await respond(handle, codec, permit)
                coding = None
                if len(body) >= MIN_COMPRESSED_BYTES and self._compress_replies:
                    body, coding = await request.compress(body, handle)
                await request.send_reply(body, json_length, coding, events, permit)
                return
        except Exception as fault:
            error = as_request_error(fault)
        # Outside the `except` block, the exception no longer keeps the request's
        # tensors alive.
        await _fail(handle, request, error, started)


async def _fail(
    handle: ModelHandle | None,
    request: HttpRequest[Any],
    error: RequestError,
    started: float,
) -> None:
    is_storm = log_limiter.is_limited(
        handle.label if handle else NO_MODEL, error.reason
    )
    await request.find_id(may_wait=not (is_storm or isinstance(error, Abandoned)))
    request.status = error.status
    report_failure(handle, request.codec.id, error, started)
    if isinstance(error, Abandoned):
        await request.close_connection(error)
    else:
        await delay_refusal(handle, error)
        await request.send_error(error)
