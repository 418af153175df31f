"""What the transports need of the server around them."""

import functools
import time
from typing import Any, Protocol

from mlserver import MLModel, ModelSettings, Settings
from mlserver.cloudevents import CloudEventsMiddleware
from mlserver.types import InferenceResponse

from ..core.errors import NotFound, RequestError, Unavailable
from ..mlserver_compat.adapter import ServedModel, has_own_predict
from ..serving.metrics import metrics
from .exchange import Exchange, Payload, header_safe

# Each of these carries the request's id in a reply.
ID_HEADERS = (b"x-request-id", b"ce-id", b"ce-requestid")
Events = tuple[tuple[bytes, bytes], ...]


class Models(Protocol):
    def find(self, name: str, version: str | None) -> MLModel | None: ...

    def is_loading(self, name: str, version: str | None) -> bool: ...

    def names(self) -> list[str]: ...


class Books(Protocol):
    """MLServer's own metrics."""

    rest_in_progress: int

    def model(
        self, name: str, version: str | None, ok: bool, seconds: float
    ) -> None: ...

    def rest(self, route: str, status: int, seconds: float) -> None: ...

    def grpc(self, code: str, seconds: float) -> None: ...


class Site:
    def __init__(self, settings: Settings, models: Models, books: Books) -> None:
        self.settings, self.models, self.books = settings, models, books
        self.draining = False
        self._events = CloudEventsMiddleware(settings)
        self._event_headers = functools.lru_cache(1024)(self._make_event_headers)

    def is_foreign(self, name: str, version: str | None) -> bool:
        """The request is for MLServer's own route to answer."""
        model = self.models.find(name, version)
        return model is not None and has_own_predict(model)

    async def answer(
        self, name: str, version: str | None, exchange: Exchange[Payload]
    ) -> tuple[Payload, Events]:
        """The reply, and its CloudEvents headers other than `ID_HEADERS`."""
        model = self.models.find(name, version)
        if self.draining:
            raise await self.refuse(
                exchange, Unavailable("the server is shutting down")
            )
        if not (isinstance(model, ServedModel) and model.endpoint):
            raise await self.refuse(exchange, self.absence(name, version))
        started, ok = time.monotonic(), False
        try:
            payload = await model.endpoint.answer(exchange)
            ok = True
        finally:
            self.books.model(name, version, ok, time.monotonic() - started)
        return payload, self._event_headers(name)

    async def refuse(
        self, exchange: Exchange[Any], error: RequestError
    ) -> RequestError:
        """Account for a request that reaches no model."""
        metrics().unrouted_refusals[error.reason] += 1
        await exchange.find_id()
        exchange.log_failure("model=-", error)
        return error

    def absence(self, name: str, version: str | None) -> RequestError:
        which = f"Model {name:.200}" + (
            f" with version {version:.200}" if version else ""
        )
        if self.models.find(name, version) or self.models.is_loading(name, version):
            return Unavailable(f"{which} is not ready yet")
        return NotFound(f"{which} not found")

    def _make_event_headers(self, name: str) -> Events:
        blank = InferenceResponse(model_name=name, outputs=[])
        named = ModelSettings.model_construct(name=name)
        self._events.response_middleware(blank, named)
        headers = getattr(blank.parameters, "headers", {})
        return tuple(
            (key.lower().encode(), header_safe(text).encode())
            for key, text in headers.items()
        )
