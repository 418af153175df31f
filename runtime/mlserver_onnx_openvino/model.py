"""The runtime class that `model-settings.json` names."""

import asyncio
import socket
from pathlib import Path

from mlserver import ModelSettings
from mlserver.utils import to_absolute_path

from .core.errors import LoadError
from .core.files import ModelFiles, local_path
from .core.messages import ModelInfo
from .mlserver_compat.adapter import ServedModel, content_types
from .mlserver_compat.install import install
from .mlserver_compat.workers import cpu_share, in_worker
from .model_store.failures import loading
from .serving.local import LocalBackend
from .serving.metrics import queue_depth
from .serving.remote.server import RpcServer

_closing: set[asyncio.Task[None]] = set()


class OpenVINOModel(ServedModel):
    """Serves an ONNX model on ONNX Runtime's OpenVINO execution provider."""

    def __init__(self, settings: ModelSettings) -> None:
        install()
        # With a `max_batch_time`, MLServer would put its own batcher before ours.
        super().__init__(settings.model_copy(update={"max_batch_time": 0}))
        self._local: LocalBackend | None = None
        # A reference count for the backend: MLServer, and each connection from the main
        # process. That one may still have requests after MLServer has unloaded us here.
        self._users = 0

    async def load(self) -> bool:
        with loading(self.name, self.version):
            options = self.options()
            content_types(self.settings)
            if self.settings.cache_enabled:
                raise LoadError(
                    "remove cache_enabled: MLServer's response cache ignores the "
                    "model and version, and so answers one with another's result"
                )
            self._local = await LocalBackend.load(
                self.name,
                self._locate(),
                options,
                cpus=cpu_share(),
                max_batch_size=self.settings.max_batch_size,
                on_depth=queue_depth().labels(self.name, self.version or "").inc,
            )
        self.backend, self._users = self._local, 1
        if not in_worker():
            self.open_handle()
        return True

    async def unload(self) -> bool:
        if self.backend:
            await self.close_handle()
            await self._release()
        return True

    def _locate(self) -> ModelFiles:
        settings = self.settings
        uri = settings.parameters.uri if settings.parameters else None
        path = Path(to_absolute_path(settings, local_path(uri or ".")))
        home = Path(to_absolute_path(settings, "."))
        return ModelFiles.locate(
            path.absolute(), self.version, home if home.is_absolute() else None
        )

    async def _accept(self, end: socket.socket) -> ModelInfo:
        """Called in a worker, by the model's `Proxy` in the main process."""
        if self._local is None:
            raise LoadError(f"model {self.name!r} is not loaded")

        def on_close() -> None:
            task = asyncio.create_task(self._release())
            _closing.add(task)
            task.add_done_callback(_closing.discard)

        self._users += 1
        await RpcServer(self._local, on_close).open(end)
        return self._local.info

    async def _release(self) -> None:
        self._users -= 1
        if self._local and not self._users:
            local, self._local = self._local, None
            await local.close()
