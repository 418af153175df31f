"""A further front end's picture of the supervisor's models."""

import time
from collections import Counter

from ..core.errors import RequestError
from ..core.messages import Placement
from ..serving.handle import ModelHandle
from ..serving.metrics import Increase, VersionMetrics
from ..serving.tallies import Fixed, Tally
from ..transports.context import EventHeaders, unknown_model
from .backends import Connections, CopyBackend, DirectBackend, SupervisorBackend
from .messages import Offer, Routes, Way

_BACKENDS = {
    Way.COPY: CopyBackend,
    Way.DIRECT: DirectBackend,
    Way.SUPERVISOR: SupervisorBackend,
}


class _Version:
    """A handle that is made from an offer, and that handle's watcher."""

    def __init__(self, offer: Offer, connections: Connections) -> None:
        self._number = offer.number
        self._supervisor = connections.supervisor
        configured = offer.configured
        info = (configured.inner if configured else offer.interface).info
        backend = _BACKENDS[offer.way](offer.number, info, connections)
        self.handle = ModelHandle(
            offer.interface,
            configured.around(backend) if configured else backend,
            offer.options,
            (offer.usage, VersionMetrics(offer.queued_at_copies)),
        )
        self.handle.watcher = self
        self._reported = Counter[str]()

    def on_fallback(self, placement: Placement) -> None:
        self._supervisor.notify("note_fallback", self._number, placement)

    async def on_close(self) -> None:
        """It is the supervisor that has asked for this."""

    def take(self) -> Increase:
        series = self.handle.metrics
        now = self.handle.backend.statistics()
        series.queued_at_copies.set(now.queued)
        series.counts.update(now.counts - self._reported)
        self._reported = now.counts
        return series.take()

    def has_news(self, since: float) -> bool:
        own = self.handle
        return bool(own.admission.unanswered) or own.metrics.last_request_at >= since


class Mirror:
    """The `ModelDirectory` of a further front end. It is used on the event loop.

    A request is for the supervisor unless `is_current` at its start. So no caller gets
    an old version after any other has seen the new one.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._changes = Tally(Fixed.CHANGES)
        self.routes = Routes(-1, {}, [], frozenset(), {})
        self.has_other_runtimes = False
        self._versions: dict[int, _Version] = {}
        self._handles: dict[tuple[str, str | None], ModelHandle] = {}
        self._event_headers: dict[str, EventHeaders] = {}
        self._taken_at = 0.0

    def update(self, routes: Routes, offers: list[Offer]) -> None:
        for offer in offers:
            self._versions[offer.number] = _Version(offer, self._connections)
            self._event_headers[offer.interface.name] = offer.event_headers
        self.routes = routes
        self.has_other_runtimes = None in routes.found.values()
        self._handles = {
            key: self._versions[number].handle
            for key, number in routes.found.items()
            if isinstance(number, int)
        }

    async def release(self, number: int) -> dict[int, Increase]:
        """Waits for the version's last requests. The routes no longer lead to it."""
        version = self._versions[number]
        await version.handle.close()
        await version.handle.backend.close()
        del self._versions[number]
        return {number: version.take()}

    def note_fallback(self, number: int, placement: Placement) -> None:
        if version := self._versions.get(number):
            version.handle.note_fallback(placement)

    def take_increases(self) -> dict[int, Increase]:
        since = self._taken_at
        self._taken_at = time.monotonic()
        return {n: v.take() for n, v in self._versions.items() if v.has_news(since)}

    def is_current(self) -> bool:
        return self._changes.total() == self.routes.changes

    def serves(self, name: str | None, version: str | None) -> bool:
        return (name, version) in self._handles

    def event_headers(self, name: str) -> EventHeaders:
        return self._event_headers[name]

    def handle_for(self, name: str, version: str | None) -> ModelHandle | None:
        if handle := self._handles.get(key := (name, version or None)):
            return handle
        found = self.routes.found.get(key, unknown_model(name, version))
        if isinstance(found, RequestError):
            raise found.rebuilt(found.message)
        return None

    def loading(self) -> dict[str, list[str]]:
        return self.routes.loading

    def names(self) -> list[str]:
        return self.routes.names

    def handles(self) -> list[ModelHandle]:
        return [h for (_, version), h in self._handles.items() if version is None]
