"""Routes an HTTP request to our application or to MLServer's."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from ...core.caller import current_caller
from ...core.errors import Abandoned, RequestError, as_request_error
from ...protocols.json_body import dumps
from ...protocols.openai.base import error_message
from ...serving.admission import Permit, unrouted_admission
from ..auth import ApiKey, is_open_page, is_open_route
from ..compression import inflate_request
from ..context import ServerContext
from ..headers import http_caller
from ..steps import report_failure
from .bodies import (
    error_body,
    error_headers,
    read_body,
    replaying,
    send_body,
    send_closing,
)
from .inference import ROUTE, TARGET
from .routes import OPENAI_PREFIXES, Route, match

_BODY_HEADERS = (b"content-length", b"content-encoding", b"transfer-encoding")
_PREFLIGHT_HEADERS = {b"origin", b"access-control-request-method"}


class DispatchMiddleware:
    """Sends inference on our models to `inference`, and everything else to `fallback`.

    This is where a request's key is checked and its model looked up, and where the
    drain refuses it.
    """

    def __init__(
        self,
        context: ServerContext,
        inference: ASGIApp,
        fallback: ASGIApp,
        has_cors: bool,
    ) -> None:
        self._context = context
        self._inference = inference
        self.fallback = fallback
        self._has_cors = has_cors
        self._passed_on = 0
        # This says whether some model has a custom route at a path. Such a route takes
        # precedence.
        self.is_taken: Callable[[str], bool] = lambda _: False

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Returns the chosen application's coroutine.

        Not being a coroutine itself saves time.
        """
        if scope["type"] != "http":
            if scope["type"] == "websocket" and self._context.api_key:
                return send({"type": "websocket.close"})
            return self.fallback(scope, receive, send)
        is_post = scope["method"] == "POST"
        route = None
        handle = None
        try:
            if is_post:
                route = match(scope["path"], scope.get("root_path", ""))
            if self._context.api_key:
                self._authenticate(self._context.api_key, scope)
            if is_post:
                self._context.refuse_if_draining()
                if route and route.is_for_task:
                    return self._to_task(route, scope, receive, send)
                handle = route.find_handle(self._context.models) if route else None
        except RequestError as error:
            return self._refuse(route, error, scope, receive, send)
        if handle is None:
            return self._pass_on(route, scope, receive, send)
        scope[ROUTE] = route
        scope[TARGET] = handle
        return self._inference(scope, receive, send)

    async def wait_until_idle(self) -> None:
        while self._passed_on or self._context.metrics.rest_in_progress:
            await asyncio.sleep(0.02)

    def _to_task(
        self, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        if self.is_taken(_path_of(scope)):
            return self._pass_on(None, scope, receive, send)
        scope[ROUTE] = route
        scope[TARGET] = None
        return self._inference(scope, receive, send)

    def _authenticate(self, key: ApiKey, scope: Scope) -> None:
        method = scope["method"]
        headers = dict(scope["headers"])
        path = _path_of(scope)
        # A browser sends no credentials with a CORS preflight, and it reaches no model.
        is_preflight = method == "OPTIONS" and headers.keys() >= _PREFLIGHT_HEADERS
        if is_open_route(method, path) or (is_preflight and self._has_cors):
            return
        if not is_open_page(method, path) or self.is_taken(path):
            key.check(headers.get(b"authorization", b""), headers.get(b"x-api-key"))

    async def _pass_on(
        self, route: Route | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._passed_on += 1
        chunks: list[bytes] = []
        try:
            with Permit(unrouted_admission()) as permit:
                try:
                    replay = await _read_within_limit(scope, receive, permit, chunks)
                except RequestError as fault:
                    error = as_request_error(fault)
                else:
                    # The memory that another runtime uses for a request is not ours to
                    # count.
                    permit.release()
                    current_caller.set(http_caller(scope))
                    await self.fallback(scope, replay, send)
                    return
            # The refusal looks for an id in the body, which cannot be received twice.
            start = replaying(chunks[0], receive) if chunks else receive
            await self._refuse(route, error, scope, start, send)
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
            scope[ROUTE] = route
            scope[TARGET] = error
            await self._inference(scope, receive, send)
            return
        report_failure(None, None, error, time.monotonic(), scope["path"][:200])
        if isinstance(error, Abandoned):
            await send_closing(send, error)
            return
        path = _path_of(scope)
        is_openai = path.startswith(OPENAI_PREFIXES)
        body = dumps(error_message(error)) if is_openai else error_body(error)
        await send_body(send, error.status, error_headers(error), body)


def _path_of(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


async def _read_within_limit(
    scope: Scope, receive: Receive, permit: Permit, chunks: list[bytes]
) -> Receive:
    """Read the body for MLServer, which would read and inflate one of any size."""
    body = await read_body(receive, dict(scope["headers"]), chunks, permit)
    # MLServer inflates only this spelling, and leaves any other to the runtime.
    if (b"content-encoding", b"gzip") in scope["headers"]:
        body = await inflate_request(body, "body")
        kept = [pair for pair in scope["headers"] if pair[0] not in _BODY_HEADERS]
        scope["headers"] = [*kept, (b"content-length", b"%d" % len(body))]
    chunks.clear()
    return replaying(body, receive)
