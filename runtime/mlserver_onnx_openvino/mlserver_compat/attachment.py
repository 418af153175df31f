"""Installs our routes, servers and shutdown handling on one running MLServer."""

import asyncio
import contextlib
from typing import Any

from mlserver import MLServer

from ..core.logs import logger
from ..core.runtime_tuning import tune_process
from ..core.server_settings import read_server_settings
from ..model_store.catalogue import Catalogue
from ..model_store.rollout import Rollout
from ..transports.context import ServerContext
from . import data_plane
from .metrics_buffer import MetricsBuffer
from .registry import ModelRegistry
from .rest_app import install_rest_app
from .servers import Servers
from .startup import abort_start

_DRAIN_SECONDS = 60


class Attachment:
    """Made once for each server, on its event loop."""

    def __init__(self, server: MLServer) -> None:
        try:
            self.settings = read_server_settings()
        except ValueError as error:
            abort_start(server, str(error))
        self._server = server
        self._models = ModelRegistry(server._model_registry)
        event_headers = data_plane.event_headers(server._settings)
        self.context = ServerContext(self._models, MetricsBuffer(server), event_headers)
        self._rollout: Rollout | None = None
        data_plane.amend(server._data_plane, self.context, self._models, self._is_ready)
        self._dispatcher = install_rest_app(server, self.context, self._models)
        self._servers = Servers(
            server, self.context, self._dispatcher, self.settings.server
        )
        self._taking_over = asyncio.create_task(self._servers.take_over())
        tune_process()

    def manage(self, catalogue: Catalogue) -> Rollout:
        """Have a rollout do the loading and unloading of models."""
        handlers: Any = self._server._model_repository_handlers
        self._rollout = rollout = Rollout(
            catalogue, self._models, self._server._settings.load_models_at_startup
        )
        handlers.index = rollout.index
        handlers.load, handlers.unload = rollout.load, rollout.unload
        return rollout

    async def drain(self) -> None:
        """Take no new requests, and finish those that are in flight."""
        self.context.draining = True
        logger.info("finishing the requests in flight")
        if self._rollout:
            self._rollout.stop()
        await asyncio.wait([self._taking_over])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await asyncio.gather(
                    self._servers.stop_grpc(_DRAIN_SECONDS),
                    self._dispatcher.wait_until_idle(),
                )
                await self._models.close_ours()
                # This comes last, as the health routes answer throughout the drain.
                await self._servers.stop_rest(_DRAIN_SECONDS)

    def _is_ready(self) -> bool:
        models = self._models.all()
        return (
            bool(models)
            and all(model.ready for model in models)
            and not self.context.draining
            and self._servers.is_listening
            and (self._rollout is None or self._rollout.started)
        )
