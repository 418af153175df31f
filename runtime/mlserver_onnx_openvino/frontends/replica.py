"""A front end's replica of the main process's model registry."""

import time
from collections import Counter

from ..core.errors import RequestError
from ..core.messages import Placement
from ..serving.handle import ModelHandle
from ..serving.metrics import MetricsDelta, VersionMetrics
from ..serving.shared_counters import FixedCounter, SharedCounter
from ..transports.context import EventHeaders, unknown_model
from .backends import Connections, CopyBackend, DirectBackend, MainProcessBackend
from .messages import BackendRoute, ModelDescriptor, Routes

_BACKENDS = {
    BackendRoute.COPY: CopyBackend,
    BackendRoute.DIRECT: DirectBackend,
    BackendRoute.MAIN_PROCESS: MainProcessBackend,
}


class _Version:
    """A handle made from a `ModelDescriptor`, and the watcher of that handle."""

    def __init__(self, descriptor: ModelDescriptor, connections: Connections) -> None:
        self._number = descriptor.number
        self._main_process = connections.main_process
        configured = descriptor.configured
        info = (configured.inner if configured else descriptor.interface).info
        backend = _BACKENDS[descriptor.route](descriptor.number, info, connections)
        self.handle = ModelHandle(
            descriptor.interface,
            configured.around(backend) if configured else backend,
            descriptor.options,
            (descriptor.usage, VersionMetrics(descriptor.queued_at_copies)),
        )
        self.handle.watcher = self
        self._reported = Counter[str]()

    def on_fallback(self, placement: Placement) -> None:
        self._main_process.notify("note_fallback", self._number, placement)

    async def on_close(self) -> None:
        """The main process asked for the close, so it need not be told."""

    def take(self) -> MetricsDelta:
        series = self.handle.metrics
        now = self.handle.backend.statistics()
        series.queued_at_copies.set(now.queued)
        series.counts.update(now.counts - self._reported)
        self._reported = now.counts
        return series.take()

    def has_news(self, since: float) -> bool:
        handle = self.handle
        return (
            bool(handle.admission.unanswered) or handle.metrics.last_request_at >= since
        )


class RegistryReplica:
    """The `ModelDirectory` of a front end, for the event loop.

    A request goes to the main process unless the replica `is_current` at its start. So
    no caller gets an old version after another caller has seen the new one.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._changes = SharedCounter(FixedCounter.CHANGES)
        self.routes = Routes(-1, {}, [], frozenset(), {})
        self.has_other_runtimes = False
        self._versions: dict[int, _Version] = {}
        self._handles: dict[tuple[str, str | None], ModelHandle] = {}
        self._event_headers: dict[str, EventHeaders] = {}
        self._taken_at = 0.0

    def update(self, routes: Routes, descriptors: list[ModelDescriptor]) -> None:
        for descriptor in descriptors:
            self._versions[descriptor.number] = _Version(descriptor, self._connections)
            self._event_headers[descriptor.interface.name] = descriptor.event_headers
        self.routes = routes
        self.has_other_runtimes = None in routes.models.values()
        self._handles = {
            key: self._versions[number].handle
            for key, number in routes.models.items()
            if isinstance(number, int)
        }

    async def release(self, number: int) -> dict[int, MetricsDelta]:
        """Waits for the version's last requests. The routes no longer lead to it."""
        version = self._versions[number]
        await version.handle.close()
        await version.handle.backend.close()
        del self._versions[number]
        return {number: version.take()}

    def note_fallback(self, number: int, placement: Placement) -> None:
        if version := self._versions.get(number):
            version.handle.note_fallback(placement)

    def take_increases(self) -> dict[int, MetricsDelta]:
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
        key = (name, version or None)
        if handle := self._handles.get(key):
            return handle
        target = self.routes.models.get(key, unknown_model(name, version))
        if isinstance(target, RequestError):
            raise target.rebuilt(target.message)
        return None

    def loading(self) -> dict[str, list[str]]:
        return self.routes.loading

    def names(self) -> list[str]:
        return self.routes.names

    def handles(self) -> list[ModelHandle]:
        return [h for (_, version), h in self._handles.items() if version is None]
