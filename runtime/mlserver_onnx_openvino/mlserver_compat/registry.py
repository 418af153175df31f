"""Wraps MLServer's model registry: look-ups, the order of versions, and safe loads."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import mlserver.registry
from mlserver import MLModel, ModelSettings
from mlserver.context import model_context
from mlserver.registry import ModelRegistryHook, MultiModelRegistry, SingleModelRegistry

from ..config.settings_files import names_our_runtime
from ..config.versions import version_key
from ..core.errors import NotFound, RequestError, Unavailable
from ..core.logs import logger
from ..model_store.failures import LoadFailure
from ..serving.handle import ModelHandle
from ..serving.metrics import metrics
from ..transports.context import model_title, unknown_model
from .adapter import ServedModel, has_own_predict, is_ours
from .patching import around

# False during the loads that MLServer itself begins at the start.
by_request = ContextVar("by_request", default=False)


def install() -> None:
    @around(mlserver.registry, "_is_newer")
    def is_newer(original: Any, a: MLModel, b: MLModel) -> Any:
        """The original holds `v9` to be newer than `v10`."""
        if not (is_ours(a) and is_ours(b)):
            return original(a, b)
        return 1 if version_key(a.version) >= version_key(b.version) else -1

    @around(SingleModelRegistry, "_register")
    def register(original: Any, versions: SingleModelRegistry, model: MLModel) -> None:
        # After an unload, the default version is unset until it is next read. The
        # original would then make this model the default, even if it is not the newest.
        if is_ours(model):
            _ = versions.default
        original(versions, model)


class ModelRegistry:
    """The server's loaded models. It also replaces the registry's own loading."""

    def __init__(self, registry: MultiModelRegistry) -> None:
        self._registry = registry
        # Each model that is loading maps to its name and its version.
        self._loading: dict[MLModel, tuple[str, str | None]] = {}
        self._retiring: set[asyncio.Task[None]] = set()
        self._original_load = registry.load
        # Called whenever the answers of `handle_for` may have changed.
        self.on_change: Callable[[], None] = lambda: None

        @around(registry, "load")
        async def load(_: Any, settings: ModelSettings) -> MLModel:
            try:
                return await self.load(settings)
            except LoadFailure as failure:
                logger.error("%s", failure.in_full)
                raise

        @around(registry, "unload")
        async def unload(original: Any, name: str) -> None:
            """This is for MLServer's own repository. A rollout has its own way."""
            if not self.cancel_loads(name):
                try:
                    await original(name)
                finally:
                    self.on_change()
                return
            # A model that was loading at the start is removed by its failure.
            ready = [m.version for m in self.all() if m.name == name and m.ready]
            await asyncio.gather(*filter(None, (self.unload(name, v) for v in ready)))

    def find(self, name: str, version: str | None) -> MLModel | None:
        versions = self._registry._models.get(name)
        return versions._find_model(version) if versions else None

    def handle_for(self, name: str, version: str | None) -> ModelHandle | None:
        model = self.find(name, version)
        if model is not None and has_own_predict(model):
            return None
        if not (isinstance(model, ServedModel) and model.handle):
            raise self.why_unavailable(name, version)
        return model.handle

    def why_unavailable(self, name: str, version: str | None) -> RequestError:
        if self.find(name, version) or self.is_loading(name, version):
            return Unavailable(f"{model_title(name, version)} is not ready yet")
        return unknown_model(name, version)

    def addresses(self) -> set[tuple[str, str | None]]:
        """Returns each name and version that `handle_for` knows."""
        known = [*((m.name, m.version) for m in self.all()), *self._loading.values()]
        return {
            (name, each or None) for name, version in known for each in (version, None)
        }

    def is_loading(self, name: str, version: str | None) -> bool:
        keys = self._loading.values()
        return any(n == name and version in (v, None, "") for n, v in keys)

    def all(self) -> list[MLModel]:
        models: list[MLModel] = []
        for versions in self._registry._models.values():
            models += versions._versions.values()
            if versions.default and not versions.default.version:
                models.append(versions.default)
        return models

    def names(self) -> list[str]:
        return sorted({model.name for model in self.all()})

    def handles(self) -> list[ModelHandle]:
        defaults = (self.find(name, None) for name in self._registry._models)
        ours = (
            m for m in defaults if isinstance(m, ServedModel) and not has_own_predict(m)
        )
        return [model.handle for model in ours if model.handle]

    def loading(self) -> dict[str, list[str]]:
        aliases: dict[str, list[str]] = {}
        serving = {model.name for model in self.all() if model.ready}
        for model in [*self._loading, *self.all()]:
            if model.name not in serving:
                parameters = model.settings.parameters
                setting = ((parameters and parameters.extra) or {}).get("aliases")
                # The load has yet to check the setting.
                names = setting if isinstance(setting, list) else []
                aliases.setdefault(model.name, []).extend(map(str, names))
        return aliases

    def described(self, name: str, version: str | None) -> ModelHandle:
        model = self.find(name, version)
        if isinstance(model, ServedModel) and model.handle:
            return model.handle
        if model and model.ready:
            raise NotFound(
                f"model {name!r} has no such route: it is not run by us here"
            )
        raise self.why_unavailable(name, version)

    def all_described(self, name: str, version: str | None) -> list[ModelHandle]:
        if name:
            self.described(name, version)
        models = [
            model
            for model in self.all()
            if name in ("", model.name) and version in (None, model.version)
        ]
        models.sort(key=lambda model: (model.name, version_key(model.version)))
        return [m.handle for m in models if isinstance(m, ServedModel) and m.handle]

    def problem(self, model: MLModel) -> str | None:
        """Returns why a model that is in the registry is not ready."""
        backend = model.backend if isinstance(model, ServedModel) else None
        return backend.problem() if backend else None

    def introduce(self, model: MLModel) -> None:
        """Let a model of ours find the others, as an ensemble has to."""
        if isinstance(model, ServedModel):
            model.find_handle = self.handle_for

    def versions(self, name: str) -> list[str]:
        ready_versions = (m.version for m in self.all() if m.name == name and m.ready)
        return sorted(filter(None, ready_versions), key=version_key)

    async def load(self, settings: ModelSettings) -> MLModel:
        key = settings.name, settings.version
        present = self.find(*key)
        if present and present.version != settings.version:
            present = None
        if not names_our_runtime(settings.implementation_):
            return await self._load_foreign(settings, is_new=present is None)
        # As for refusals, the series has to start at 0.
        metrics().reloads[settings.name, "failed"] += 0
        model = self._registry._model_initialiser(settings)
        self.introduce(model)
        self._loading[model] = key
        self.on_change()
        try:
            with model_context(settings):
                loaded = await self._load_then_register(model, present)
        except Exception:
            metrics().reloads[settings.name, "failed"] += 1
            raise
        finally:
            del self._loading[model]
            self.on_change()
        metrics().reloads[settings.name, "replaced" if present else "added"] += 1
        return loaded

    def unload(self, name: str, version: str | None) -> asyncio.Task[None] | None:
        """The version is gone at once. The task ends after its last request.

        MLServer's own method fails if two versions of a model are unloaded together.
        """
        model = self.find(name, version)
        if model is None or (model.version or None) != version:
            return None
        versions = self._registry._models[name]
        versions._versions.pop(model.version or "", None)
        if versions.default is model:
            versions._clear_default()
        if versions.empty():
            del self._registry._models[name]
        self.on_change()
        return self._retire(model, self._registry._on_model_unload)

    def cancel_loads(self, name: str | None = None) -> bool:
        """Cancels the loads of one model, or of all. Returns whether there were any."""
        cancelled = [
            model.cancel_load()
            for model in [*self._loading, *self.all()]
            if isinstance(model, ServedModel) and name in (None, model.name)
        ]
        return any(cancelled)

    async def close_ours(self, timeout: float) -> None:
        for model in self.all():
            if isinstance(model, ServedModel):
                self._retire(model, [])
        if self._retiring:
            await asyncio.wait(self._retiring, timeout=timeout)

    async def _load_foreign(self, settings: ModelSettings, is_new: bool) -> MLModel:
        token = by_request.set(True)
        try:
            return await self._original_load(settings)
        except asyncio.CancelledError:
            # MLServer would leave it in the registry, never to become ready.
            if is_new:
                self.unload(settings.name, settings.version or None)
            raise
        finally:
            by_request.reset(token)
            self.on_change()

    async def _load_then_register(
        self, model: MLModel, present: MLModel | None
    ) -> MLModel:
        """MLServer would make a new version the default first, and load it second."""
        registry = self._registry
        try:
            if present:
                for reload_hook in registry._on_model_reload:
                    model = await reload_hook(present, model)
            else:
                for hook in registry._on_model_load:
                    model = await hook(model)
            model.ready = await model.load()
        except BaseException:
            if not present:  # Some workers may have loaded it.
                self._retire(model, registry._on_model_unload)
            raise
        if model.name not in registry._models:
            registry._models[model.name] = SingleModelRegistry(
                model.settings,
                registry._on_model_load,
                registry._on_model_reload,
                registry._on_model_unload,
                registry._model_initialiser,
            )
        # Another load of this version may have finished meanwhile.
        replaced = self.find(model.name, model.version)
        registry._models[model.name]._register(model)
        if replaced and replaced.version == model.version:
            self._retire(replaced, [])
        logger.info(
            "%s model %r successfully.", "Reloaded" if present else "Loaded", model.name
        )
        return model

    def _retire(
        self, model: MLModel, hooks: Sequence[ModelRegistryHook]
    ) -> asyncio.Task[None]:
        """Unload a model in the background, as its last requests may take long."""

        async def retire() -> None:
            with model_context(model.settings):
                await asyncio.gather(*(h(model) for h in hooks), return_exceptions=True)
                was_ready = model.ready
                try:
                    model.ready = not await model.unload()
                except Exception:
                    logger.exception("cannot unload model %r", model.name)
                if hooks and was_ready:
                    which = f"version {model.version} of " if model.version else ""
                    logger.info("Unloaded %smodel %r successfully.", which, model.name)

        task = asyncio.create_task(retire())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        return task
