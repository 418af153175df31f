"""The ASGI application behind the inference paths of our models."""

import asyncio
import functools
import re
import time
from dataclasses import dataclass
from typing import Any

from starlette.types import Receive, Scope, Send
from starlette_exporter import PrometheusMiddleware

from ..errors import Abandoned, InvalidRequest, NotFound, RequestError
from ..logs import request_id
from ..signature import listed
from .bodies import error_reply, send_body
from .exchange import header_safe
from .http_exchange import HttpExchange
from .site import ID_HEADERS, Site
from .watchman import Watchman

TARGET = "inference_target"
_PATH = re.compile(
    r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
    r"/(infer|infer:raw|infer_stream|generate|generate_stream)"
)


@dataclass(frozen=True, slots=True)
class Target:
    # None: the server's only model.
    name: str | None
    version: str | None
    action: str
    # The path as MLServer's metrics and traces name it.
    route: str


@functools.lru_cache(256)
def match(path: str) -> Target | None:
    if path == "/infer:raw":
        return Target(None, None, "infer:raw", path)
    found = _PATH.fullmatch(path)
    if found is None:
        return None
    name, version, action = found.groups()
    versioned = "/versions/{model_version}" if version else ""
    return Target(
        name, version, action, f"/v2/models/{{model_name}}{versioned}/{action}"
    )


class Inference:
    """Expects the request's `Target` in its scope."""

    def __init__(self, site: Site) -> None:
        self._site, self._watchman = site, Watchman()
        self._meter = _Meter(site) if site.settings.metrics_endpoint else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        site, meter, target = self._site, self._meter, scope[TARGET]
        started, watch = time.monotonic(), self._watchman.watch(receive)
        exchange = HttpExchange(
            target.action,
            dict(scope["headers"]),
            receive,
            watch,
            site.settings.gzip_enabled,
        )
        if meter:
            meter.in_progress.inc()
        status = Abandoned.status
        try:
            name = target.name or await self._only_model(exchange)
            if exchange.raw and site.is_foreign(name, target.version):
                error = NotFound(f"model {name!r} has no infer:raw: use infer")
                raise await site.refuse(exchange, error)
            (headers, body), events = await site.answer(name, target.version, exchange)
            status, identifier = 200, header_safe(exchange.id).encode()
            headers += events
            headers += [(key, identifier) for key in ID_HEADERS]
        except RequestError as error:
            status, (headers, body) = error.status, error_reply(error, id=exchange.id)
            headers.append((b"x-request-id", header_safe(exchange.id).encode()))
        except asyncio.CancelledError:
            if not watch.is_gone:
                raise
            headers, body = [(b"connection", b"close")], b""
        finally:
            self._watchman.release(watch)
        # For the access log, which is written as the reply is sent.
        request_id.set(exchange.id)
        try:
            await send_body(send, status, headers, body)
        finally:
            if meter:
                meter.record(target.route, status, time.monotonic() - started)

    async def _only_model(self, exchange: HttpExchange) -> str:
        names = self._site.models.names()
        if len(names) == 1:
            return names[0]
        raise await self._site.refuse(
            exchange,
            InvalidRequest(
                f"the server holds {listed(names)}: use /v2/models/NAME/infer:raw"
            )
            if names
            else NotFound("the server holds no model"),
        )


class _Meter:
    """Feeds MLServer's REST metrics, without its middleware's search for the route."""

    def __init__(self, site: Site) -> None:
        no_app: Any = None
        self._metrics = PrometheusMiddleware(
            no_app, prefix=site.settings.metrics_rest_server_prefix
        )
        self.in_progress = self._metrics.requests_in_progress.labels("POST", "mlserver")
        self._series = functools.cache(self._make_series)

    def record(self, route: str, status: int, seconds: float) -> None:
        self.in_progress.dec()
        count, duration = self._series(route, status)
        count.inc()
        duration.observe(seconds)

    def _make_series(self, route: str, status: int) -> tuple[Any, Any]:
        labels = ("POST", route, status, "mlserver")
        return (
            self._metrics.request_count.labels(*labels),
            self._metrics.request_time.labels(*labels),
        )
