"""The runtime class that `model-settings.json` names."""

from mlserver import ModelSettings

from .backends.base import Backend
from .backends.configured import ConfiguredBackend
from .config.settings_files import SETTINGS_FILE, names_our_runtime, read_settings
from .core.errors import LoadError
from .loading.loader import load_backend
from .loading.model_source import ModelSource, folders_of
from .loading.settings_keys import refuse_misplaced_keys
from .mlserver_compat.adapter import ServedModel, content_types, has_own_predict
from .mlserver_compat.install import install
from .mlserver_compat.workers import cpu_share, worker_count
from .model_store.failures import loading
from .serving.ensemble import EnsembleBackend


class OpenVINOModel(ServedModel):
    """Serves an ONNX model on ONNX Runtime's OpenVINO execution provider."""

    def __init__(self, settings: ModelSettings) -> None:
        install()
        self._original_settings = settings
        parameters = settings.parameters
        # With a `max_batch_time`, MLServer would put its own batcher before ours.
        changes = {"max_batch_time": 0}
        if not (has_own_predict(self) or (parameters and parameters.environment_path)):
            changes["parallel_workers"] = 0
        super().__init__(settings.model_copy(update=changes))

    async def load(self) -> bool:
        with loading(self.name, self.version, *folders_of(self.settings)):
            content_types(self.settings)
            if self.settings.cache_enabled:
                raise LoadError(
                    "remove cache_enabled: MLServer's response cache ignores the "
                    "model and version, and so answers one with another's result"
                )
            if names_our_runtime(self.settings.implementation_):
                # MLServer's own repository has dropped such keys as it read the file.
                for folder in folders_of(self.settings):
                    if (path := folder / SETTINGS_FILE).is_file():
                        refuse_misplaced_keys(read_settings(path), path)
            source = ModelSource.of(self.settings)
            await self.open_backend(self._load_backend(source))
        self.make_handle(source.options)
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
                cpus=cpu_share(),
                workers=worker_count(self._original_settings),
            )
        try:
            return ConfiguredBackend(self.name, backend, config) if config else backend
        except LoadError:
            await backend.close()
            raise
