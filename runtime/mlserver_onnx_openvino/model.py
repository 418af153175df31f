"""The runtime class that `model-settings.json` names."""

from pathlib import Path

from mlserver import ModelSettings
from mlserver.utils import to_absolute_path

from .core.errors import LoadError
from .core.files import ModelFiles, local_path
from .mlserver_compat.adapter import ServedModel, content_types
from .mlserver_compat.in_worker import cpu_share, in_worker
from .mlserver_compat.install import install
from .mlserver_compat.workers import workers_for
from .model_store.failures import loading
from .serving.loading import load_backend


class OpenVINOModel(ServedModel):
    """Serves an ONNX model on ONNX Runtime's OpenVINO execution provider."""

    def __init__(self, settings: ModelSettings) -> None:
        install()
        # With a `max_batch_time`, MLServer would put its own batcher before ours.
        super().__init__(settings.model_copy(update={"max_batch_time": 0}))

    async def load(self) -> bool:
        with loading(self.name, self.version):
            options = self.options()
            content_types(self.settings)
            if self.settings.cache_enabled:
                raise LoadError(
                    "remove cache_enabled: MLServer's response cache ignores the "
                    "model and version, and so answers one with another's result"
                )
            await self.open_backend(
                load_backend(
                    self.name,
                    self._locate(),
                    options,
                    max_batch_size=self.settings.max_batch_size,
                    cpus=cpu_share() if in_worker() else None,
                    workers=workers_for(self.settings),
                )
            )
        if not in_worker():
            self.open_handle()
        return True

    def _locate(self) -> ModelFiles:
        settings = self.settings
        uri = settings.parameters.uri if settings.parameters else None
        path = Path(to_absolute_path(settings, local_path(uri or ".")))
        home = Path(to_absolute_path(settings, "."))
        return ModelFiles.locate(
            path.absolute(), self.version, home if home.is_absolute() else None
        )
