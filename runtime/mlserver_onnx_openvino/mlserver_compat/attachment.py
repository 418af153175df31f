"""Our hold on one running MLServer."""

import asyncio
import contextlib
import gc
import sys
from typing import Any

from mlserver import MLServer

from ..core.logs import logger
from ..core.server_settings import read_server_settings
from ..model_store.catalogue import Catalogue
from ..model_store.rollout import Rollout
from ..transports.context import ServerContext
from . import data_plane
from .grpc import replace_grpc_server
from .metrics_buffer import MetricsBuffer
from .registry import ModelRegistry
from .rest_app import install_rest_app

_DRAIN_SECONDS = 60
# More than the requests in flight hold, so that those alone start no collection.
_ALLOCATIONS_A_COLLECTION = 10_000
_SWITCH_SECONDS = 0.0005


def _tune_interpreter() -> None:
    # A full collection would walk all that has been imported: a pause of 100 ms.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    # An instance needs the interpreter several times a run, and a busy event loop would
    # keep it waiting for 5 ms each time.
    sys.setswitchinterval(_SWITCH_SECONDS)


class Attachment:
    def __init__(self, server: MLServer) -> None:
        try:
            self.settings = read_server_settings()
        except ValueError as error:
            raise SystemExit(f"error: {error}") from None
        _tune_interpreter()
        self._server = server
        self._models = ModelRegistry(server._model_registry)
        self.context = ServerContext(
            self._models,
            MetricsBuffer(server),
            data_plane.event_headers(server._settings),
        )
        self._rollout: Rollout | None = None
        self._taking_over: asyncio.Task[None] | None = None
        data_plane.amend(server._data_plane, self.context, self._models, self._is_ready)
        self._dispatcher = install_rest_app(server, self.context, self._models)

    def manage(self, catalogue: Catalogue) -> Rollout:
        """Put the loading and unloading of models in the hands of a rollout."""
        handlers: Any = self._server._model_repository_handlers
        self._rollout = rollout = Rollout(
            catalogue, self._models, self._server._settings.load_models_at_startup
        )
        handlers.index = rollout.index
        handlers.load, handlers.unload = rollout.load, rollout.unload
        return rollout

    def take_over_soon(self) -> None:
        """Call when the tasks of MLServer's servers exist or are about to."""
        self._taking_over = asyncio.create_task(self._take_over())

    async def drain(self) -> None:
        """Take no new requests, and finish those that are in flight."""
        self.context.draining = True
        logger.info("finishing the requests in flight")
        if self._rollout:
            self._rollout.stop()
        if self._taking_over:
            await asyncio.wait([self._taking_over])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await asyncio.gather(
                    self._server._grpc_server._server.stop(_DRAIN_SECONDS),
                    self._dispatcher.wait_until_idle(),
                )
                await self._models.close_ours()

    async def _take_over(self) -> None:
        while not hasattr(self._server._grpc_server, "_server"):
            await asyncio.sleep(0)
        # uvicorn has put its own handlers over MLServer's by now, and with those it
        # would close its port at the signal, before the drain.
        self._server._add_signal_handlers()
        await replace_grpc_server(self._server, self.context)

    def _is_ready(self) -> bool:
        models = self._models.all()
        return (
            bool(models)
            and all(model.ready for model in models)
            and not self.context.draining
            and (self._taking_over is None or self._taking_over.done())
            and (self._rollout is None or self._rollout.started)
        )
