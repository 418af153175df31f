"""Brings the versions of one model to a desired state, by applying `reconcile`."""

import asyncio
import math
import time
from typing import NamedTuple, Protocol

from mlserver import MLModel, ModelSettings

from ..core.logs import logger, printable
from ..serving.metrics import metrics
from .entries import Entry
from .failures import LoadFailure, loading
from .reconcile import Cancel, Candidate, Desired, Load, Unload, Version, reconcile
from .version_policy import allowed_versions

# A load that failed for a shortage is tried again, after twice as long each time.
_FIRST_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 30


class Failed(NamedTuple):
    entry: Entry
    failure: LoadFailure
    pause: float
    retry_at: float


class Registry(Protocol):
    """The server's loaded models."""

    async def load(self, settings: ModelSettings) -> MLModel: ...

    def unload(self, name: str, version: Version) -> asyncio.Task[None] | None:
        """The version is gone at once. The task ends after its last request."""

    def all(self) -> list[MLModel]: ...

    def problem(self, model: MLModel) -> str | None:
        """Why one of them is not ready."""


class ModelRollout:
    """Runs on the event loop. Each load is a task, which only `settled` waits for."""

    def __init__(self, name: str, registry: Registry) -> None:
        self._name = name
        self._registry = registry
        self._entries: dict[Version, Entry] = {}
        self._desired = Desired([])
        # The outcome of the latest attempt to load each version.
        self.loaded: dict[Version, Entry] = {}
        self.failed: dict[Version, Failed] = {}
        self.loading: dict[Version, tuple[Entry, asyncio.Task[None]]] = {}
        # Earlier attempts at these do not count, until they are tried again.
        self._afresh: set[Version] = set()
        self._is_settled = asyncio.Event()

    def load_afresh(self, entries: list[Entry]) -> None:
        """Load the allowed versions, whether or not they have changed."""
        allowed, limit = allowed_versions(entries)
        candidates = [Candidate(entry.version, entry.fingerprint) for entry in allowed]
        self._afresh = {entry.version for entry in allowed}
        self._aim(entries, Desired(candidates, limit, removed=not entries))

    def follow(self, entries: list[Entry], previous: list[Entry]) -> None:
        """A poll acts only on our versions, and on a change that it has seen twice."""
        allowed, limit = allowed_versions(entries)
        seen = {entry.version: entry.fingerprint for entry in previous}
        candidates = [
            Candidate(
                e.version,
                e.fingerprint,
                (e.is_ours or e.version in self._afresh)
                and seen.get(e.version) == e.fingerprint,
            )
            for e in allowed
        ]
        just_vanished = seen.keys() - {entry.version for entry in entries}
        ours = {version for version, entry in self.loaded.items() if entry.is_ours}
        protected = frozenset(just_vanished | (self.serving() - ours))
        self._aim(entries, Desired(candidates, limit, not entries, protected))

    def unload_all(self) -> list[asyncio.Task[None]]:
        """Cancels the loads too. The tasks end once all of the model is gone."""
        return self._aim([], Desired([], removed=True))

    def stop(self) -> None:
        """Cancel the loads, and leave the rest as it is."""
        self._aim([], Desired([]))

    async def settled(self) -> None:
        """Waits until no load is under way. Raises unless some version serves then."""
        await self._is_settled.wait()
        if self.serving():
            return
        if failure := self.failure():
            raise failure
        cause = (
            f"`versions` allows none of {list(self._entries)}"
            if self._entries
            else "the load was cancelled"
        )
        raise LoadFailure(f"cannot load model {self._name!r}: {cause}")

    def failure(self) -> LoadFailure | None:
        """Returns the error of the newest allowed version that failed to load."""
        for candidate in self._desired.candidates:
            if candidate.version in self.failed:
                return self.failed[candidate.version].failure
        return None

    def serving(self) -> set[Version]:
        models = self._registry.all()
        versions = {m.version or None for m in models if m.name == self._name}
        # MLServer registers another runtime's model before it has loaded.
        return versions - (self.loading.keys() - self.loaded.keys())

    def _aim(self, entries: list[Entry], desired: Desired) -> list[asyncio.Task[None]]:
        self._entries = {entry.version: entry for entry in entries}
        self._desired = desired
        return self._step()

    def _step(self) -> list[asyncio.Task[None]]:
        """Returns the tasks of what it has cancelled or unloaded."""
        loaded: dict[Version, int | None] = dict.fromkeys(self.serving())
        for version in self.loaded.keys() - self._afresh:
            loaded[version] = self.loaded[version].fingerprint
        failed = {
            version: last.entry.fingerprint
            for version, last in self.failed.items()
            if version not in self._afresh and time.monotonic() < last.retry_at
        }
        under_way = {v: entry.fingerprint for v, (entry, _) in self.loading.items()}
        ending = []
        for action in reconcile(self._desired, loaded, failed, under_way):
            match action:
                case Load(version):
                    entry = self._entries[version]
                    self._log_reason(entry)
                    task = asyncio.create_task(self._load(entry, self._cancel(version)))
                    self.loading[version] = entry, task
                case Cancel(version):
                    ending.append(self._cancel(version))
                case Unload(version):
                    self.loaded.pop(version, None)
                    ending.append(self._registry.unload(self._name, version))
        if self.loading:
            self._is_settled.clear()
        else:
            self._afresh.clear()
            self._is_settled.set()
        return [task for task in ending if task]

    def _log_reason(self, entry: Entry) -> None:
        version = entry.version
        earlier, _ = self.loading.get(version, (self.loaded.get(version), None))
        if earlier and earlier.fingerprint != entry.fingerprint:
            logger.info(
                "model %r version %s is loaded again, for a change in %s",
                *(self._name, version or "-", printable(entry.changes_since(earlier))),
            )

    def _cancel(self, version: Version) -> asyncio.Task[None] | None:
        _, task = self.loading.pop(version, (None, None))
        if task:
            task.cancel()
            logger.info(
                "the load of model %r version %s is cancelled",
                self._name,
                version or "-",
            )
        return task

    async def _load(self, entry: Entry, predecessor: asyncio.Task[None] | None) -> None:
        try:
            if predecessor:
                await asyncio.wait([predecessor])
            await self._registry.load(_settings_of(entry))
        except Exception as error:
            self._note_failure(entry, error)
        else:
            self.failed.pop(entry.version, None)
            self.loaded[entry.version] = entry
        # Another runtime's load may have ignored its cancellation.
        if self.loading.get(entry.version) == (entry, asyncio.current_task()):
            del self.loading[entry.version]
            self._afresh.discard(entry.version)
        self._step()

    def _note_failure(self, entry: Entry, error: Exception) -> None:
        failure = error
        if not isinstance(failure, LoadFailure):
            message = f"cannot load model {entry.name!r}: {error!r}"
            failure = LoadFailure(message, folders=[entry.home])
        pause = math.inf
        last = self.failed.get(entry.version)
        is_retry = bool(last and last.failure.is_transient and failure.is_transient)
        if failure.is_transient:
            pause = 2 * last.pause if last and is_retry else _FIRST_RETRY_SECONDS
            pause = min(pause, _MAX_RETRY_SECONDS)
        retry_at = time.monotonic() + pause
        self.failed[entry.version] = Failed(entry, failure, pause, retry_at)
        if not is_retry:
            again = ". It will be tried again" if failure.is_transient else ""
            logger.error("%s%s", failure.in_full, again, exc_info=failure is not error)


def _settings_of(entry: Entry) -> ModelSettings:
    try:
        with loading(entry.name, entry.version, entry.home):
            return entry.settings()
    except LoadFailure:
        # The registry counts the loads that get as far as it.
        metrics().reloads[entry.name, "failed"] += 1
        raise
