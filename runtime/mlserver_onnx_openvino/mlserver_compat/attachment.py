"""Installs our routes, servers and shutdown handling on one running MLServer."""

import asyncio
import contextlib
import contextvars
import time
from typing import TYPE_CHECKING, Any

from mlserver import MLServer
from mlserver.errors import MLServerError

from ..config.server_settings import PREFIX, server_settings
from ..core.logs import logger
from ..core.runtime_tuning import tune_process
from ..model_store.catalogue import Catalogue
from ..model_store.rollout import Rollout
from ..transports.auth import ApiKey
from ..transports.context import ServerContext
from . import data_plane, workers
from .adapter import is_ensemble
from .metrics_buffer import MetricsBuffer
from .registry import ModelRegistry
from .rest_app import install_rest_app
from .servers import Servers
from .startup import abort_start

if TYPE_CHECKING:
    from ..frontends.supervisor import FrontEnds

# The end of the drain time is kept for closing the models and stopping MLServer.
_CLOSING_SECONDS = 2
_CLOSING_SHARE = 0.25


class Attachment:
    """Made once for each server, on its event loop."""

    def __init__(self, server: MLServer) -> None:
        try:
            self.settings = server_settings()
        except ValueError as error:
            abort_start(server, str(error))
        self._server = server
        self.is_stopping = False
        self.models = ModelRegistry(server._model_registry)
        event_headers = data_plane.event_headers(server._settings)
        self.context = ServerContext(self.models, MetricsBuffer(server), event_headers)
        if key := self.settings.api_key:
            self.context.api_key = ApiKey(key.get_secret_value())
        self._rollout: Rollout | None = None
        data_plane.amend(server._data_plane, self.context, self.models, self.is_ready)
        self._dispatcher = install_rest_app(server, self.context, self.models)
        self.servers = Servers(
            server, self.context, self.models, self._dispatcher, self.settings
        )
        self._apply_model_control()
        workers.attach(server)
        # In the caller's context, the server's log lines would name the first model.
        self._taking_over = asyncio.create_task(
            self.servers.take_over(), context=contextvars.Context()
        )
        self._frontends: FrontEnds | None = None
        self._adding_frontends = asyncio.create_task(
            self._add_frontends(), context=contextvars.Context()
        )
        tune_process()

    async def _add_frontends(self) -> None:
        """Before the server is ready, their start would only slow the loads down."""
        while not self._has_ready_models():
            await asyncio.sleep(0.05)
        self._frontends = self.servers.start_frontends(self.settings)

    def manage(self, catalogue: Catalogue) -> Rollout:
        """Have a rollout do the loading and unloading of models."""
        handlers: Any = self._server._model_repository_handlers
        rollout = Rollout(
            catalogue, self.models, self._server._settings.load_models_at_startup
        )
        self._rollout = rollout
        handlers.index = rollout.index
        handlers.load = rollout.load
        handlers.unload = rollout.unload
        self._apply_model_control()
        return rollout

    async def drain(self, is_signalled: bool) -> None:
        """Take no new requests, and finish those that are in flight."""
        self.is_stopping = True
        self._adding_frontends.cancel()
        seconds = self.settings.drain_seconds
        closing = min(_CLOSING_SECONDS, seconds * _CLOSING_SHARE)
        end = time.monotonic() + seconds - closing
        if self._rollout:
            self._rollout.stop()
        self.models.cancel_loads()
        delay = min(self.settings.drain_delay_seconds, seconds / 2)
        if is_signalled and delay:
            # Kubernetes goes on sending requests for a moment after the signal.
            logger.info("taking requests for %g s more", delay)
            await asyncio.sleep(delay)
        self.context.draining = True
        logger.info("finishing the requests in flight")
        await asyncio.wait([self._taking_over])
        others = [self._frontends] if self._frontends else []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(end - time.monotonic()):
                await asyncio.gather(
                    self.servers.stop_grpc(seconds),
                    self._dispatcher.wait_until_idle(),
                    *(each.drain(seconds) for each in others),
                )
        # A run that nobody waits for any more is no reason to stay.
        await self.models.close_ours(closing / 2)
        # This comes last, as the health routes answer throughout the drain.
        left = max(end - time.monotonic(), 0)
        await asyncio.gather(
            self.servers.stop_rest(left), *(each.stop(left) for each in others)
        )

    def _apply_model_control(self) -> None:
        async def refuse(name: str) -> bool:
            raise MLServerError(
                "loading and unloading by request is off: set "
                f"{PREFIX}MODEL_CONTROL=true to allow it",
                403,
            )

        loads_at_start = self._server._settings.load_models_at_startup
        if not self.settings.allows_model_control(loads_at_start):
            handlers: Any = self._server._model_repository_handlers
            handlers.load = refuse
            handlers.unload = refuse

    def why_nothing_is_served(self) -> str | None:
        """Returns the cause, if the loads at the start have ended and left no model."""
        rollout = self._rollout
        is_wanted = (
            self.settings.exit_on_error
            and self._server._settings.load_models_at_startup
        )
        if not (is_wanted and rollout and rollout.started) or self.is_stopping:
            return None
        if any(not is_ensemble(model) for model in self.models.all()):
            return None
        return rollout.first_problem()

    def is_ready(self) -> bool:
        return self._adding_frontends.done() and self._has_ready_models()

    def _has_ready_models(self) -> bool:
        # An ensemble that lacks one of its models must not keep the others from work.
        models = [model for model in self.models.all() if not is_ensemble(model)]
        return (
            bool(models)
            and all(model.ready for model in models)
            and not self.is_stopping
            and self.servers.is_listening
            and (self._rollout is None or self._rollout.started)
        )
