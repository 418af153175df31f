"""The first stop of an HTTP request, which picks our application or MLServer's."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...core.errors import RequestError, as_request_error
from ...core.logs import logger, printable
from ...serving.handle import ModelHandle
from ...serving.metrics import metrics
from ..compression import inflate_request
from ..context import ServerContext
from .bodies import error_body, error_headers, read_body, send_body
from .inference import ROUTE, TARGET
from .routes import match

_BODY_HEADERS = (b"content-length", b"content-encoding", b"transfer-encoding")


class DispatchMiddleware:
    """Sends inference on our models to `inference`, and everything else to `fallback`.

    This is where a request's model is looked up, and where the drain refuses it.
    """

    def __init__(
        self, context: ServerContext, inference: ASGIApp, fallback: ASGIApp
    ) -> None:
        self._context, self._inference, self._fallback = context, inference, fallback
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._fallback(scope, receive, send)
            return
        self._in_flight += 1
        route = None
        target: ModelHandle | RequestError | None = None
        try:
            try:
                if scope["method"] == "POST":
                    route = match(
                        scope["path"].removeprefix(scope.get("root_path", ""))
                    )
                    self._context.refuse_if_draining()
                    target = route.find_handle(self._context.models) if route else None
                if target is None:
                    receive = await _read_within_limit(scope, receive)
            except RequestError as error:
                target = as_request_error(error)
            if target is None:
                await self._fallback(scope, receive, send)
            elif route:
                scope[ROUTE], scope[TARGET] = route, target
                await self._inference(scope, receive, send)
            elif isinstance(target, RequestError):
                await _refuse(scope, send, target)
        finally:
            self._in_flight -= 1

    async def wait_until_idle(self) -> None:
        while self._in_flight:
            await asyncio.sleep(0.02)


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


async def _refuse(scope: Scope, send: Send, error: RequestError) -> None:
    metrics().unrouted_refusals[error.reason] += 1
    path = printable(scope["path"][:200])
    logger.warning(
        "%s status=%d error=%s", path, error.status, printable(error.message)
    )
    await send_body(send, error.status, error_headers(error), error_body(error))
