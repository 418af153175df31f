"""What an HTTP request meets first: it picks our application or MLServer's."""

import asyncio

from fastapi import FastAPI
from mlserver.tracing import get_tracer_provider
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import RequestError, Unavailable
from ..core.logs import logger, printable
from ..serving.metrics import metrics
from ..serving.threads import WorkerThreads
from .bodies import Headers, error_reply, inflate_body, read_body
from .inference import TARGET, Inference, Target, match
from .sending import send_body
from .site import Site

_FRAMING = (b"content-length", b"content-encoding", b"transfer-encoding")


class Front:
    def __init__(self, app: FastAPI, site: Site) -> None:
        self._site = site
        self._stock = app.build_middleware_stack()
        self._ours = _with_middleware(Inference(site), app, site)
        # One at a time, so that many small bombs take no more memory than one.
        self._inflater = WorkerThreads(1)
        self.in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._stock(scope, receive, send)
            return
        self.in_flight += 1
        try:
            if target := self._our_target(scope):
                scope[TARGET] = target
                await self._ours(scope, receive, send)
            else:
                await self._pass_on(scope, receive, send)
        finally:
            self.in_flight -= 1

    async def emptied(self) -> None:
        while self.in_flight:
            await asyncio.sleep(0.02)

    def _our_target(self, scope: Scope) -> Target | None:
        if scope["method"] != "POST":
            return None
        target = match(scope["path"].removeprefix(scope.get("root_path", "")))
        if target is None or target.name is None or target.action == "infer:raw":
            return target
        return None if self._site.is_foreign(target.name, target.version) else target

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        """MLServer would read and inflate a body of any size."""
        headers = dict(scope["headers"])
        try:
            if self._site.draining and scope["method"] == "POST":
                raise Unavailable("the server is shutting down")
            if any(name in headers for name in _FRAMING):
                receive = await self._bounded(scope, headers, receive)
        except RequestError as error:
            metrics().unrouted_refusals[error.reason] += 1
            path = printable(scope["path"][:200])
            logger.warning("%s status=%d error=%s", path, error.status, error.message)
            await send_body(send, error.status, *error_reply(error))
            return
        await self._stock(scope, receive, send)

    async def _bounded(
        self, scope: Scope, headers: Headers, receive: Receive
    ) -> Receive:
        body = await read_body(receive, headers, [])
        # MLServer inflates only this spelling; any other is its runtime's to read.
        if b"gzip" in (value for key, value in scope["headers"] if key == _FRAMING[1]):
            body = await self._inflater.run(inflate_body, body)
            kept = [pair for pair in scope["headers"] if pair[0] not in _FRAMING]
            scope["headers"] = [*kept, (b"content-length", b"%d" % len(body))]
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _with_middleware(inner: ASGIApp, app: FastAPI, site: Site) -> ASGIApp:
    """CORS and tracing as MLServer has them. We compress and count by ourselves."""
    for kind, arguments, options in app.user_middleware:
        if kind is CORSMiddleware:
            inner = kind(inner, *arguments, **options)
    if site.settings.tracing_server:
        inner = OpenTelemetryMiddleware(
            inner,
            default_span_details=lambda scope: (
                f"POST {scope[TARGET].route}",
                {"http.route": scope[TARGET].route},
            ),
            tracer_provider=get_tracer_provider(site.settings),
        )
    return inner
