"""Keeps the loaded versions in step with the disk, by applying `reconcile`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mlserver import MLModel, ModelSettings
from mlserver.errors import ModelNotFound
from mlserver.types import (
    RepositoryIndexRequest,
    RepositoryIndexResponse,
    RepositoryIndexResponseItem,
    State,
)

from ..core.logs import logger, printable
from ..core.versions import version_key
from .catalogue import Catalogue, VersionsByName
from .entries import Entry
from .failures import LoadFailure, loading
from .reconcile import Candidate, Desired, Load, Version, reconcile
from .version_policy import allowed_versions


class Registry(Protocol):
    """The server's loaded models."""

    async def load(self, settings: ModelSettings) -> MLModel: ...

    async def unload(self, name: str, version: Version) -> None: ...

    def is_loading(self, name: str, version: Version) -> bool: ...

    def all(self) -> list[MLModel]: ...


@dataclass
class _History:
    """The outcome of the latest attempt to load each version of one model."""

    loaded: dict[Version, Entry] = field(default_factory=dict)
    # With the error's message.
    failed: dict[Version, tuple[Entry, str]] = field(default_factory=dict)


class Rollout:
    """Loads and unloads models at the start, by request, and when a poll sees a change.

    It runs on the event loop, and scans the disk in a thread.
    """

    def __init__(
        self, catalogue: Catalogue, registry: Registry, load_all: bool
    ) -> None:
        self._catalogue, self._registry, self._load_all = catalogue, registry, load_all
        self._on_disk: VersionsByName = {}
        self._history = defaultdict[str, _History](_History)
        # Models that someone has loaded (True) or unloaded (False) by request.
        self._wanted: dict[str, bool] = {}
        self._notices: set[str] = set()
        self._lock = asyncio.Lock()
        self._poller: asyncio.Task[None] | None = None
        self.started = False

    async def start(self, given: Sequence[ModelSettings], poll_seconds: float) -> None:
        """Raises if a model has no version that loads. `given` came from MLServer."""
        async with self._lock:
            await self._scan()
            names = list(self._on_disk) if self._load_all else []
            await asyncio.gather(
                *(self._converge(name) for name in names),
                *(self._registry.load(s) for s in given if s.name not in self._on_disk),
            )
            for name in names:
                if not self._serving(name):
                    raise self._failure(name) or self._nothing_allowed(name)
        if not (self._on_disk or given):
            logger.warning("%s holds no model yet", self._catalogue.root)
        self.started = True
        if poll_seconds:
            self._poller = asyncio.create_task(self._poll(poll_seconds))

    def stop(self) -> None:
        if self._poller:
            self._poller.cancel()

    async def load(self, name: str) -> bool:
        """Load the model's versions afresh, whether or not they have changed."""
        async with self._lock:
            await self._scan()
            if name not in self._on_disk:
                raise ModelNotFound(name)
            self._wanted[name] = True
            await self._converge(name, force=True)
            if failure := self._failure(name):
                raise failure
            if not self._serving(name):
                raise self._nothing_allowed(name)
        return True

    async def unload(self, name: str) -> bool:
        async with self._lock:
            versions = self._serving(name)
            if not versions and name not in self._on_disk:
                raise ModelNotFound(name)
            self._wanted[name] = False
            await asyncio.gather(*(self._unload(name, version) for version in versions))
        return True

    async def index(self, request: RepositoryIndexRequest) -> RepositoryIndexResponse:
        found = await asyncio.to_thread(self._catalogue.scan)
        ready = {(m.name, m.version) for m in self._registry.all() if m.ready}
        keys = {(e.name, e.version) for entries in found.values() for e in entries}
        items = []
        for name, version in sorted(
            ready | keys, key=lambda key: (key[0], version_key(key[1]))
        ):
            _, reason = self._history[name].failed.get(version, (None, ""))
            if (name, version) in ready:
                state = State.READY
            elif request.ready:
                continue
            elif self._registry.is_loading(name, version):
                state, reason = State.LOADING, ""
            else:
                state, reason = State.UNAVAILABLE, reason or "not loaded"
            item = RepositoryIndexResponseItem(name=name, state=state, reason=reason)
            item.version = version
            items.append(item)
        return RepositoryIndexResponse(items)

    async def _poll(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                async with self._lock:
                    previous = self._on_disk
                    await self._scan()
                    await asyncio.gather(
                        *(
                            self._converge(n, previous.get(n, []))
                            for n in self._polled()
                        )
                    )
            except Exception as error:  # A failing disk is no reason to stop serving.
                self._warn_once([*self._notices, f"cannot look for changes: {error}"])

    def _polled(self) -> set[str]:
        """Our models. Those of other runtimes load only at the start and by request."""
        entries = [entry for found in self._on_disk.values() for entry in found]
        entries += [e for past in self._history.values() for e in past.loaded.values()]
        names = {entry.name for entry in entries if entry.is_ours}
        return {name for name in names if self._wanted.get(name, self._load_all)}

    async def _scan(self) -> None:
        def scan() -> tuple[VersionsByName, dict[tuple[str, Version], int]]:
            models = self._catalogue.scan()
            entries = (entry for found in models.values() for entry in found)
            # A fingerprint reads the disk on first use, so take them in this thread.
            return models, {(e.name, e.version): e.fingerprint for e in entries}

        self._on_disk, present = await asyncio.to_thread(scan)
        for name, past in self._history.items():
            past.failed = {v: f for v, f in past.failed.items() if (name, v) in present}
        self._warn_once(self._catalogue.notices)

    def _warn_once(self, notices: Sequence[str]) -> None:
        for notice in dict.fromkeys(notices):
            if notice not in self._notices:
                logger.warning("%s", printable(notice))
        self._notices = set(notices)

    async def _converge(
        self, name: str, previous: list[Entry] | None = None, force: bool = False
    ) -> None:
        """Apply `reconcile` to one model. A poll passes what it saw the time before."""
        entries = {entry.version: entry for entry in self._on_disk.get(name, [])}
        desired, past = self._desired(name, previous), self._history[name]
        # With `force`, earlier attempts do not count until a version is tried again.
        ignored = set(entries) if force else set()
        while True:
            loaded: dict[Version, int | None] = dict.fromkeys(self._serving(name))
            for version in past.loaded.keys() - ignored:
                loaded[version] = past.loaded[version].fingerprint
            failed = {
                version: entry.fingerprint
                for version, (entry, _) in past.failed.items()
                if version not in ignored
            }
            match reconcile(desired, loaded, failed):
                case [Load(version)]:
                    ignored.discard(version)
                    await self._load(entries[version])
                case unloads:
                    for action in unloads:
                        await self._unload(name, action.version)
                    return

    def _desired(self, name: str, previous: list[Entry] | None) -> Desired:
        entries = self._on_disk.get(name, [])
        allowed, limit = allowed_versions(entries)
        if previous is None:
            candidates = [Candidate(e.version, e.fingerprint) for e in allowed]
            return Desired(candidates, limit, removed=not entries)
        # A poll acts only on our versions, and on a change only once it is seen twice.
        seen = {entry.version: entry.fingerprint for entry in previous}
        candidates = [
            Candidate(
                e.version,
                e.fingerprint,
                e.is_ours and seen.get(e.version) == e.fingerprint,
            )
            for e in allowed
        ]
        just_vanished = seen.keys() - {entry.version for entry in entries}
        ours = {v for v, entry in self._history[name].loaded.items() if entry.is_ours}
        protected = frozenset(just_vanished | (self._serving(name) - ours))
        return Desired(candidates, limit, not entries, protected)

    async def _load(self, entry: Entry) -> None:
        past = self._history[entry.name]
        try:
            with loading(entry.name, entry.version):
                settings = entry.settings()
            await self._registry.load(settings)
        except Exception as error:
            is_known = isinstance(error, LoadFailure)
            message = printable(
                str(error)
                if is_known
                else f"cannot load model {entry.name!r}: {error!r}"
            )
            past.failed[entry.version] = entry, message
            logger.error("%s", message, exc_info=not is_known)
        else:
            past.failed.pop(entry.version, None)
            past.loaded[entry.version] = entry

    async def _unload(self, name: str, version: Version) -> None:
        self._history[name].loaded.pop(version, None)
        await self._registry.unload(name, version)

    def _serving(self, name: str) -> set[Version]:
        return {m.version or None for m in self._registry.all() if m.name == name}

    def _failure(self, name: str) -> LoadFailure | None:
        """The error of the newest allowed version that failed to load."""
        failed = self._history[name].failed
        for entry in allowed_versions(self._on_disk[name])[0]:
            if entry.version in failed:
                return LoadFailure(failed[entry.version][1])
        return None

    def _nothing_allowed(self, name: str) -> LoadFailure:
        found = [entry.version for entry in self._on_disk[name]]
        return LoadFailure(
            f"cannot load model {name!r}: `versions` allows none of {found}"
        )
