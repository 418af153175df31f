"""The runtime class that `model-settings.json` names."""

from mlserver import ModelSettings

from .core.errors import LoadError
from .core.messages import Backend
from .mlserver_compat.adapter import ServedModel, content_types
from .mlserver_compat.in_worker import cpu_share, in_worker
from .mlserver_compat.install import install
from .mlserver_compat.workers import workers_for
from .model_store.failures import loading
from .serving.configured import ConfiguredBackend
from .serving.ensemble import EnsembleBackend
from .serving.loading import load_backend
from .serving.model_source import ModelSource, folders_of


class OpenVINOModel(ServedModel):
    """Serves an ONNX model on ONNX Runtime's OpenVINO execution provider."""

    def __init__(self, settings: ModelSettings) -> None:
        install()
        # With a `max_batch_time`, MLServer would put its own batcher before ours.
        super().__init__(settings.model_copy(update={"max_batch_time": 0}))

    async def load(self) -> bool:
        with loading(self.name, self.version, *folders_of(self.settings)):
            content_types(self.settings)
            if self.settings.cache_enabled:
                raise LoadError(
                    "remove cache_enabled: MLServer's response cache ignores the "
                    "model and version, and so answers one with another's result"
                )
            await self.open_backend(self._load_backend(ModelSource.of(self.settings)))
        if not in_worker():
            self.open_handle()
        return True

    async def _load_backend(self, source: ModelSource) -> Backend:
        config = source.config
        if config and config.steps:
            if self.find_handle is None:
                raise LoadError("an ensemble cannot be loaded in MLServer's workers")
            backend: Backend = EnsembleBackend(self.name, config, self.find_handle)
        else:
            backend = await load_backend(
                self.name,
                source.files(),
                source.options,
                max_batch_size=source.max_batch_size,
                cpus=cpu_share() if in_worker() else None,
                workers=workers_for(self.settings),
            )
        try:
            return ConfiguredBackend(self.name, backend, config) if config else backend
        except LoadError:
            await backend.close()
            raise
