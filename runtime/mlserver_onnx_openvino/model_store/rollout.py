"""Keeps the loaded models in step with the disk, each on its own."""

import asyncio
from collections.abc import Awaitable, Sequence

from mlserver import ModelSettings
from mlserver.errors import ModelNotFound
from mlserver.types import (
    RepositoryIndexRequest,
    RepositoryIndexResponse,
    RepositoryIndexResponseItem,
    State,
)

from ..config.versions import version_key
from ..core.logs import logger, printable
from .catalogue import Catalogue, VersionsByName
from .failures import LoadFailure
from .model_rollout import ModelRollout, Registry
from .reconcile import Version

# An unload is answered after the last request to the model, or after this long.
_UNLOAD_WAIT_SECONDS = 5


class Rollout:
    """Loads and unloads models at the start, by request, and when a poll sees a change.

    It runs on the event loop, and scans the disk in a thread.
    """

    def __init__(
        self, catalogue: Catalogue, registry: Registry, load_all: bool
    ) -> None:
        self._catalogue = catalogue
        self._registry = registry
        self._load_all = load_all
        self._on_disk: VersionsByName = {}
        self._models: dict[str, ModelRollout] = {}
        # Models that someone has loaded (True) or unloaded (False) by request.
        self._wanted: dict[str, bool] = {}
        self._notices: set[str] = set()
        self._scanning = asyncio.Lock()
        self._poller: asyncio.Task[None] | None = None
        self.started = False
        self._is_stopped = False

    async def start(
        self,
        from_mlserver: Sequence[ModelSettings],
        poll_seconds: float,
        exit_on_error: bool,
    ) -> None:
        """Raises if a model has no version that loads.

        `from_mlserver` came from MLServer.
        """

        async def finish(name: str, load: Awaitable[object]) -> None:
            try:
                await load
            except Exception as error:
                # It may have been unloaded or removed while it loaded.
                is_wanted = self._wanted.get(name, True) and (
                    name in self._on_disk or name not in names
                )
                if is_wanted and not self._is_stopped:
                    entries = self._on_disk.get(name, [])
                    if entries and not any(entry.stops_start for entry in entries):
                        return  # Its failure has been logged.
                    if exit_on_error:
                        raise
                    logger.warning(
                        "starting without %r: %s", name, printable(str(error))
                    )

        await self._scan()
        names = list(self._on_disk) if self._load_all and not self._is_stopped else []
        for name in names:
            self._model(name).load_afresh(self._on_disk[name])
        if poll_seconds and not self._is_stopped:
            self._poller = asyncio.create_task(self._poll(poll_seconds))
        others = [
            settings for settings in from_mlserver if settings.name not in self._on_disk
        ]
        await asyncio.gather(
            *(finish(name, self._model(name).settled()) for name in names),
            *(finish(other.name, self._registry.load(other)) for other in others),
        )
        if not (self._on_disk or from_mlserver):
            logger.warning("%s holds no model yet", self._catalogue.root)
        self.started = True
        self._warn_once(self._catalogue.notices)

    def first_problem(self) -> str:
        """Returns why no model serves."""
        failures = (model.failure() for model in self._models.values())
        problems = [
            *(failure.in_full for failure in failures if failure),
            *self._stuck_ensembles(),
            *self._catalogue.notices,
            f"{self._catalogue.root} holds no model",
        ]
        return printable(problems[0])

    def stop(self) -> None:
        self._is_stopped = True
        if self._poller:
            self._poller.cancel()
        for model in self._models.values():
            model.stop()

    async def load(self, name: str) -> bool:
        """Load the model's versions afresh, whether or not they have changed."""
        await self._scan()
        if name not in self._on_disk:
            raise ModelNotFound(name)
        if self._is_stopped:
            raise LoadFailure("the server is shutting down", 503)
        steps = self._missing_steps(name)
        for each in (name, *steps):
            self._wanted[each] = True
            self._model(each).load_afresh(self._on_disk[each])
        await asyncio.gather(*(self._model(each).settled() for each in (name, *steps)))
        model = self._model(name)
        if self._is_stopped:
            raise LoadFailure("the server is shutting down", 503)
        if failure := model.failure():
            raise failure
        return True

    async def unload(self, name: str) -> bool:
        is_loaded = any(model.name == name for model in self._registry.all())
        if not (is_loaded or name in self._on_disk):
            raise ModelNotFound(name)
        self._wanted[name] = False
        if ending := self._model(name).unload_all():
            await asyncio.wait(ending, timeout=_UNLOAD_WAIT_SECONDS)
        return True

    async def index(self, request: RepositoryIndexRequest) -> RepositoryIndexResponse:
        on_disk = await asyncio.to_thread(self._catalogue.scan)
        loaded = {(m.name, m.version): m for m in self._registry.all()}
        keys = {(e.name, e.version) for entries in on_disk.values() for e in entries}
        items = []
        for name, version in sorted(
            loaded.keys() | keys, key=lambda key: (key[0], version_key(key[1]))
        ):
            model = self._model(name)
            failed = model.failed.get(version)
            reason = str(failed.failure) if failed else ""
            present = loaded.get((name, version))
            if present and present.ready:
                state = State.READY
            elif request.ready:
                continue
            elif version in model.loading:
                state = State.LOADING
                reason = ""
            elif present:
                state = State.UNAVAILABLE
                reason = self._registry.problem(present) or "not ready"
            else:
                state = State.UNAVAILABLE
                reason = reason or "not loaded"
            item = RepositoryIndexResponseItem(name=name, state=state, reason=reason)
            item.version = version
            items.append(item)
        return RepositoryIndexResponse(items)

    def _model(self, name: str) -> ModelRollout:
        if name not in self._models:
            self._models[name] = ModelRollout(name, self._registry)
        return self._models[name]

    def _missing_steps(self, name: str) -> list[str]:
        """Returns the models that an ensemble needs, and that are not loaded."""
        names = [name]
        for each in names:
            configs = (entry.config for entry in self._on_disk[each] if entry.config)
            needed = {step.model for config in configs for step in config.steps}
            names += sorted(needed.intersection(self._on_disk).difference(names))
        return [each for each in names[1:] if not self._model(each).serving()]

    def _stuck_ensembles(self) -> list[str]:
        """While anything loads, it may be the model that one of them lacks."""
        if not self.started or any(model.loading for model in self._models.values()):
            return []
        return [
            f"model {model.name!r} is unavailable: {problem}"
            for model in self._registry.all()
            for entry in [self._model(model.name).loaded.get(model.version)]
            if entry and entry.config and entry.config.steps
            if (problem := self._registry.problem(model))
        ]

    async def _poll(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                previous = await self._scan()
                for name in self._polled():
                    entries = self._on_disk.get(name, [])
                    self._model(name).follow(entries, previous.get(name, []))
            except Exception as error:  # A failing disk is no reason to stop serving.
                self._warn_once([*self._notices, f"cannot look for changes: {error}"])

    def _polled(self) -> set[str]:
        """Returns our models.

        Those of other runtimes load only at the start and by request.
        """
        entries = [entry for versions in self._on_disk.values() for entry in versions]
        for model in self._models.values():
            entries += [*model.loaded.values(), *(e for e, _ in model.loading.values())]
        names = {entry.name for entry in entries if entry.is_ours}
        return {name for name in names if self._wanted.get(name, self._load_all)}

    async def _scan(self) -> VersionsByName:
        """Returns what the scan before it found."""

        def scan() -> tuple[VersionsByName, dict[tuple[str, Version], int]]:
            models = self._catalogue.scan()
            entries = (entry for versions in models.values() for entry in versions)
            # A fingerprint reads the disk on first use, so take them in this thread.
            return models, {(e.name, e.version): e.fingerprint for e in entries}

        async with self._scanning:
            previous = self._on_disk
            self._on_disk, present = await asyncio.to_thread(scan)
        for name, model in self._models.items():
            model.failed = {
                v: f for v, f in model.failed.items() if (name, v) in present
            }
        self._warn_once(self._catalogue.notices)
        return previous

    def _warn_once(self, notices: Sequence[str]) -> None:
        notices = [*notices, *self._stuck_ensembles()]
        for notice in dict.fromkeys(notices):
            if notice not in self._notices:
                logger.warning("%s", printable(notice))
        self._notices = set(notices)
