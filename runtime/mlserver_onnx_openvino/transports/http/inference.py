"""The ASGI application behind the inference routes of our models."""

import asyncio
import contextlib
import time

from starlette.types import Receive, Scope, Send

from ...core.errors import Abandoned, RequestError
from ...protocols.v2_request import INLINE_BYTES
from ...serving.handle import ModelHandle
from ..context import ServerContext
from ..steps import delay_refusal, report_failure, respond, respond_in_parts
from .bodies import compress_body
from .disconnects import DisconnectMonitor
from .request import HttpRequest
from .routes import Route

# Keys of the scope: the request's `Route`, and its `ModelHandle` or the error that the
# look-up gave. An error comes this way too, to get an id and CORS headers.
ROUTE, TARGET = "openvino.route", "openvino.target"


class InferenceApp:
    """Answers the requests that `DispatchMiddleware` sends it, on the event loop."""

    def __init__(self, context: ServerContext, compress_replies: bool) -> None:
        self._context, self._compress_replies = context, compress_replies
        self._monitor = DisconnectMonitor()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route: Route = scope[ROUTE]
        target: ModelHandle | RequestError = scope[TARGET]
        handle = target if isinstance(target, ModelHandle) else None
        started, metrics = time.monotonic(), self._context.metrics
        client = self._monitor.add(receive)
        request = HttpRequest(scope, receive, send, client, route.action)
        status, error = Abandoned.status, None
        metrics.rest_in_progress += 1
        try:
            try:
                if isinstance(target, RequestError):
                    raise target
                await self._answer(target, request)
                status = 200
            except Exception as fault:
                await request.find_id()
                error = report_failure(handle, request.codec.id, fault, started)
            if error:
                status = error.status
                await delay_refusal(handle, error)
                await request.send_error(error)
        except asyncio.CancelledError:
            if not error:
                report_failure(handle, request.codec.id, Abandoned.by_caller(), started)
            if not client.is_gone:
                raise
            await request.close_connection()
        finally:
            self._monitor.remove(client)
            seconds = time.monotonic() - started
            metrics.rest_in_progress -= 1
            metrics.rest(route.template, status, seconds)
            if handle:
                name = handle.interface.name
                metrics.model(name, route.version, status == 200, seconds)

    async def _answer(self, handle: ModelHandle, request: HttpRequest) -> None:
        codec = request.codec
        events = self._context.event_headers(handle.interface.name)
        with handle.acquire() as permit:
            await request.read(handle, permit)
            if codec.is_stream:
                parts = respond_in_parts(handle, codec, permit)
                async with contextlib.aclosing(parts):
                    async for body, _ in parts:
                        await request.send_event(body, events)
                await request.end_events()
                return
            body, json_length = await respond(handle, codec, permit)
            coding = request.coding_for(body) if self._compress_replies else None
            if coding and len(body) <= INLINE_BYTES:
                body = compress_body(body, coding)
            elif coding:
                body = await handle.threads.run(compress_body, body, coding)
        await request.send_reply(body, json_length, coding, events)
