"""Keeps the loaded versions in step with those on disk."""

import asyncio
import math
import os
from collections.abc import Sequence
from typing import Protocol

from mlserver import MLModel, ModelSettings
from mlserver.errors import ModelNotFound
from mlserver.settings import ModelParameters
from mlserver.types import (
    RepositoryIndexRequest,
    RepositoryIndexResponse,
    RepositoryIndexResponseItem,
    State,
)

from ..core.errors import LoadError
from ..core.logs import logger, printable
from ..core.settings import Latest, ModelOptions, parse_options
from ..core.versions import version_key
from ..mlserver_compat.adapter import LoadFailure, loading
from .catalogue import Catalogue
from .entries import Entry
from .settings_files import parameter

POLL_SETTING = "MLSERVER_OPENVINO_POLL_SECONDS"
_Key = tuple[str, str | None]


class Registry(Protocol):
    async def load(self, settings: ModelSettings) -> MLModel: ...

    async def unload(self, name: str, version: str | None) -> None: ...

    def is_loading(self, name: str, version: str | None) -> bool: ...

    def all(self) -> list[MLModel]: ...


class Rollout:
    def __init__(
        self, catalogue: Catalogue, registry: Registry, load_all: bool
    ) -> None:
        self._catalogue, self._registry, self._load_all = catalogue, registry, load_all
        self._models: dict[str, list[Entry]] = {}
        # The fingerprints of the last look, of what is loaded, and of what failed to.
        self._seen: dict[_Key, int] = {}
        self._loaded: dict[_Key, int] = {}
        self._failed: dict[_Key, tuple[int, str]] = {}
        # Models that someone has loaded or unloaded by request.
        self._wanted: dict[str, bool] = {}
        self._notices: set[str] = set()
        self._lock = asyncio.Lock()
        self._poller: asyncio.Task[None] | None = None
        self.started = False

    async def start(self, given: Sequence[ModelSettings]) -> None:
        """Raises if a model has no version that loads. `given` came from MLServer."""
        seconds = _poll_seconds()
        async with self._lock:
            await self._look()
            names = list(self._models) if self._load_all else []
            await asyncio.gather(
                *(self._settle(name) for name in names),
                *(self._registry.load(s) for s in given if s.name not in self._models),
            )
            for name in names:
                if not self._versions_loaded(name):
                    raise LoadFailure(
                        self._first_failure(name) or self._no_version(name)
                    )
        if not (self._models or given):
            logger.warning("%s holds no model yet", self._catalogue.root)
        self.started = True
        if seconds:
            self._poller = asyncio.create_task(self._poll(seconds))

    def stop(self) -> None:
        if self._poller:
            self._poller.cancel()

    async def load(self, name: str) -> bool:
        async with self._lock:
            await self._look()
            if name not in self._models:
                raise ModelNotFound(name)
            self._wanted[name] = True
            await self._settle(name, afresh=True)
            if failure := self._first_failure(name):
                raise LoadFailure(failure)
            if not self._versions_loaded(name):
                raise LoadFailure(self._no_version(name))
        return True

    async def unload(self, name: str) -> bool:
        async with self._lock:
            versions = self._versions_loaded(name)
            if not versions and name not in self._models:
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
            _, reason = self._failed.get((name, version), (0, ""))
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
                    before = self._seen
                    await self._look()
                    await asyncio.gather(
                        *(self._settle(name, before) for name in self._watched())
                    )
            except Exception as error:  # A failing disk is no reason to stop serving.
                self._notify([*self._notices, f"cannot look for changes: {error}"])

    def _watched(self) -> set[str]:
        """Other runtimes' models load at the start and by request, as they did."""
        ours = {n for n, found in self._models.items() if any(e.is_ours for e in found)}
        return {
            name
            for name in ours.union(name for name, _ in self._loaded)
            if self._wanted.get(name, self._load_all)
        }

    async def _look(self) -> None:
        def look() -> tuple[dict[str, list[Entry]], dict[_Key, int]]:
            models = self._catalogue.scan()
            entries = (entry for found in models.values() for entry in found)
            return models, {(e.name, e.version): e.fingerprint for e in entries}

        self._models, self._seen = await asyncio.to_thread(look)
        self._failed = {k: v for k, v in self._failed.items() if k in self._seen}
        self._notify(self._catalogue.notices)

    def _notify(self, notices: Sequence[str]) -> None:
        for notice in dict.fromkeys(notices):
            if notice not in self._notices:
                logger.warning("%s", printable(notice))
        self._notices = set(notices)

    async def _settle(
        self, name: str, before: dict[_Key, int] | None = None, afresh: bool = False
    ) -> None:
        """With the fingerprints of the look `before`, act only on what is stable."""
        entries, kept = self._models.get(name, []), set[str | None]()
        allowed, most = _policy(entries)
        for entry in allowed:
            if len(kept) == most:
                break
            key, mark = (name, entry.version), entry.fingerprint
            is_due = before is None or (entry.is_ours and before.get(key) == mark)
            tried = (self._loaded.get(key), self._failed.get(key, (None,))[0])
            if is_due and (afresh or mark not in tried):
                await self._load(entry)
            if entry.version in self._versions_loaded(name):
                kept.add(entry.version)
        # What serves is not given up for versions that cannot.
        if entries and not kept:
            return
        for version in self._versions_loaded(name) - kept:
            key = (name, version)
            just_vanished = key in (before or ()) and key not in self._seen
            if before is None or (key in self._loaded and not just_vanished):
                await self._unload(name, version)

    async def _load(self, entry: Entry) -> None:
        key = (entry.name, entry.version)
        try:
            with loading(*key):
                settings = entry.settings()
            await self._registry.load(settings)
        except Exception as error:
            is_known = isinstance(error, LoadFailure)
            message = printable(
                str(error)
                if is_known
                else f"cannot load model {entry.name!r}: {error!r}"
            )
            self._failed[key] = entry.fingerprint, message
            logger.error("%s", message, exc_info=not is_known)
        else:
            self._failed.pop(key, None)
            if entry.is_ours:
                self._loaded[key] = entry.fingerprint

    async def _unload(self, name: str, version: str | None) -> None:
        self._loaded.pop((name, version), None)
        await self._registry.unload(name, version)

    def _versions_loaded(self, name: str) -> set[str | None]:
        return {model.version for model in self._registry.all() if model.name == name}

    def _first_failure(self, name: str) -> str | None:
        keys = ((name, entry.version) for entry in _policy(self._models[name])[0])
        return next((self._failed[key][1] for key in keys if key in self._failed), None)

    def _no_version(self, name: str) -> str:
        found = [entry.version for entry in self._models[name]]
        return f"cannot load model {name!r}: `versions` allows none of {found}"


def _policy(entries: list[Entry]) -> tuple[list[Entry], float]:
    """The versions that may be loaded, newest first, and how many of them."""
    if not entries or not entries[0].is_ours:
        return entries, math.inf
    extra = parameter(entries[0].values, "extra") or ModelParameters().extra or {}
    try:
        chosen = {"versions": extra.get("versions", "all")}
        policy = parse_options(ModelOptions, chosen).versions
    except LoadError:
        return entries, math.inf  # Each load reports it.
    if isinstance(policy, list):
        return [entry for entry in entries if entry.version in policy], math.inf
    return entries, policy.latest if isinstance(policy, Latest) else math.inf


def _poll_seconds() -> float:
    text = os.environ.get(POLL_SETTING, "").strip() or "2"
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise LoadFailure(f"{POLL_SETTING}: expected seconds from 0 up, got {text!r}")
