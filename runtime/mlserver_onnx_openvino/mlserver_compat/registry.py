"""Wraps MLServer's model registry: look-ups, the order of versions, and safe loads."""

import asyncio
from collections import Counter
from typing import Any

import mlserver.registry
from mlserver import MLModel, ModelSettings
from mlserver.context import model_context
from mlserver.registry import MultiModelRegistry, SingleModelRegistry

from ..core.errors import NotFound, RequestError, Unavailable
from ..core.logs import logger
from ..core.versions import version_key
from ..model_store.settings_files import names_our_runtime
from ..serving.handle import ModelHandle
from ..serving.metrics import metrics
from .adapter import ServedModel, has_own_predict, is_ours
from .patching import around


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
    """The server's loaded models. It also replaces the registry's own `load`."""

    def __init__(self, registry: MultiModelRegistry) -> None:
        self._registry = registry
        self._loading: Counter[tuple[str, str | None]] = Counter()
        self._original_load = registry.load
        around(registry, "load")(lambda _, settings: self.load(settings))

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
        which = f"Model {name:.200}" + (
            f" with version {version:.200}" if version else ""
        )
        if self.find(name, version) or self.is_loading(name, version):
            return Unavailable(f"{which} is not ready yet")
        return NotFound(f"{which} not found")

    def is_loading(self, name: str, version: str | None) -> bool:
        return any(n == name and version in (v, None, "") for n, v in self._loading)

    def all(self) -> list[MLModel]:
        models: list[MLModel] = []
        for versions in self._registry._models.values():
            models += versions._versions.values()
            if versions.default and not versions.default.version:
                models.append(versions.default)
        return models

    def names(self) -> list[str]:
        return sorted({model.name for model in self.all()})

    def versions(self, name: str) -> list[str]:
        found = (m.version for m in self.all() if m.name == name and m.ready)
        return sorted(filter(None, found), key=version_key)

    async def load(self, settings: ModelSettings) -> MLModel:
        if not names_our_runtime(settings.implementation_):
            return await self._original_load(settings)
        key, outcome = (settings.name, settings.version), "failed"
        present = self.find(*key)
        # A series that starts at 1 shows no increase, and so raises no alert.
        metrics().reloads[settings.name, outcome] += 0
        self._loading += Counter([key])
        try:
            if present and present.version == settings.version:
                # MLServer's own reload does keep the old model until the new is ready.
                model, outcome = await self._original_load(settings), "replaced"
            else:
                model, outcome = await self._load_then_register(settings), "added"
        finally:
            self._loading -= Counter([key])
            metrics().reloads[settings.name, outcome] += 1
        return model

    async def unload(self, name: str, version: str | None) -> None:
        present = self.find(name, version)
        if present and (present.version or None) == version:
            await self._registry.unload_version(name, version)

    async def close_ours(self) -> None:
        ours = (model for model in self.all() if isinstance(model, ServedModel))
        await asyncio.gather(*(model.unload() for model in ours))

    async def _load_then_register(self, settings: ModelSettings) -> MLModel:
        """MLServer would make a new version the default first, and load it second."""
        registry = self._registry
        model = registry._model_initialiser(settings)
        with model_context(settings):
            for hook in registry._on_model_load:
                model = await hook(model)
            model.ready = await model.load()
            if settings.name not in registry._models:
                registry._models[settings.name] = SingleModelRegistry(
                    settings,
                    registry._on_model_load,
                    registry._on_model_reload,
                    registry._on_model_unload,
                    registry._model_initialiser,
                )
            registry._models[settings.name]._register(model)
            logger.info("Loaded model %r successfully.", model.name)
        return model
