"""The first stop of an HTTP request, which picks our application or MLServer's."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...core.errors import RequestError, as_request_error
from ...core.logs import logger, printable
from ...serving.metrics import metrics
from ..compression import inflate_request
from ..context import ServerContext
from .bodies import error_body, error_headers, read_body, send_body
from .inference import ROUTE, TARGET
from .routes import Route, match

_BODY_HEADERS = (b"content-length", b"content-encoding", b"transfer-encoding")


class DispatchMiddleware:
    """Sends inference on our models to `inference`, and everything else to `fallback`.

    This is where a request's model is looked up, and where the drain refuses it.
    """

    def __init__(
        self, context: ServerContext, inference: ASGIApp, fallback: ASGIApp
    ) -> None:
        self._context, self._inference, self.fallback = context, inference, fallback
        self._passed_on = 0

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Returns the chosen application's coroutine, which saves one of its own."""
        if scope["type"] != "http":
            return self.fallback(scope, receive, send)
        if scope["method"] != "POST":
            return self._pass_on(None, scope, receive, send)
        route = match(scope["path"], scope.get("root_path", ""))
        try:
            self._context.refuse_if_draining()
            handle = route.find_handle(self._context.models) if route else None
        except RequestError as error:
            return self._refuse(route, error, scope, receive, send)
        if handle is None:
            return self._pass_on(route, scope, receive, send)
        scope[ROUTE], scope[TARGET] = route, handle
        return self._inference(scope, receive, send)

    async def wait_until_idle(self) -> None:
        while self._passed_on or self._context.metrics.rest_in_progress:
            await asyncio.sleep(0.02)

    async def _pass_on(
        self, route: Route | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._passed_on += 1
        try:
            try:
                replay = await _read_within_limit(scope, receive)
            except RequestError as error:
                await self._refuse(route, error, scope, receive, send)
            else:
                await self.fallback(scope, replay, send)
        finally:
            self._passed_on -= 1

    async def _refuse(
        self,
        route: Route | None,
        error: RequestError,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        error = as_request_error(error)
        if route:
            scope[ROUTE], scope[TARGET] = route, error
            await self._inference(scope, receive, send)
            return
        metrics().unrouted_refusals[error.reason] += 1
        path, message = printable(scope["path"][:200]), printable(error.message)
        logger.warning("%s status=%d error=%s", path, error.status, message)
        await send_body(send, error.status, error_headers(error), error_body(error))


async def _read_within_limit(scope: Scope, receive: Receive) -> Receive:
    """Read the body for MLServer, which would read and inflate one of any size."""
    body = await read_body(receive, dict(scope["headers"]), [])
    # MLServer inflates only this spelling, and leaves any other to the runtime.
    if (b"content-encoding", b"gzip") in scope["headers"]:
        body = await inflate_request(body, "body")
        kept = [pair for pair in scope["headers"] if pair[0] not in _BODY_HEADERS]
        scope["headers"] = [*kept, (b"content-length", b"%d" % len(body))]
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
