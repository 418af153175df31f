"""The ASGI application behind the inference paths of our models."""

import asyncio
import functools
import itertools
import re
import time
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from ..core.errors import Abandoned, InvalidRequest, NotFound, RequestError
from ..core.logs import request_id
from ..core.tensors import listed
from .bodies import error_reply
from .exchange import header_safe
from .http_exchange import HttpExchange
from .sending import send_body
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        site, target = self._site, scope[TARGET]
        started, watch = time.monotonic(), self._watchman.watch(receive)
        exchange = HttpExchange(
            target.action,
            dict(scope["headers"]),
            receive,
            watch,
            site.settings.gzip_enabled,
        )
        site.books.rest_in_progress += 1
        status = Abandoned.status
        try:
            name = target.name or await self._only_model(exchange)
            if exchange.raw and site.is_foreign(name, target.version):
                error = NotFound(f"model {name!r} has no infer:raw: use infer")
                raise await site.refuse(exchange, error)
            (headers, body), events = await site.answer(name, target.version, exchange)
            status, identifier = 200, header_safe(exchange.id).encode()
            headers += events
            headers += zip(ID_HEADERS, itertools.repeat(identifier))
        except RequestError as error:
            status, (headers, body) = error.status, error_reply(error, id=exchange.id)
            headers.append((b"x-request-id", header_safe(exchange.id).encode()))
        except asyncio.CancelledError:
            if not watch.is_gone:
                raise
            headers, body = [(b"connection", b"close")], b""
        finally:
            self._watchman.release(watch)
            site.books.rest_in_progress -= 1
            site.books.rest(target.route, status, time.monotonic() - started)
        # For the access log, which is written as the reply is sent.
        request_id.set(exchange.id)
        await send_body(send, status, headers, body)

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
