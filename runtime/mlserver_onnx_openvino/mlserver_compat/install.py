"""Finds the running server, and attaches to it once."""

import asyncio
import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from mlserver import MLModel, MLServer, ModelSettings
from mlserver.registry import SingleModelRegistry

# Registers `np_gzip` with MLServer, whose converters carry our models' gRPC streams.
import mlserver_np_gzip  # noqa: F401

from ..core.logs import logger
from ..model_store.catalogue import Catalogue
from . import data_plane, logs, registry, workers
from .adapter import is_ours
from .attachment import Attachment
from .contract import require_private_names
from .patching import around
from .shutdown import ExitTimer

_attachments = weakref.WeakKeyDictionary[MLServer, Attachment]()


@functools.cache
def install() -> None:
    """Called by the constructors of our model and our repository, never at import."""
    require_private_names()
    data_plane.install()
    logs.install()
    registry.install()
    workers.install()
    around(MLServer, "start")(_start)
    around(MLServer, "stop")(_stop)
    # Without our repository, the first we see of a server is the load of a model.
    around(SingleModelRegistry, "_load_model")(_attach_first)
    around(SingleModelRegistry, "_reload_model")(_attach_first)


def attachment_of(server: MLServer) -> Attachment:
    if server not in _attachments:
        _attachments[server] = Attachment(server)
    return _attachments[server]


async def _attach_first(
    original: Any, versions: SingleModelRegistry, *models: MLModel
) -> None:
    owners = (getattr(hook, "__self__", None) for hook in versions._on_model_load)
    server = next((owner for owner in owners if isinstance(owner, MLServer)), None)
    if server and is_ours(models[-1]):
        attachment_of(server).models.introduce(models[-1])
    try:
        await original(versions, *models)
    except Exception as error:
        attachment = _attachments.get(server) if server else None
        if not attachment or attachment.settings.exit_on_error:
            raise
        if registry.by_request.get() or attachment.servers.is_late:
            raise
        logger.error("%s", logs.last_line(error))


async def _start(
    original: Any, server: MLServer, models_settings: Sequence[ModelSettings] = ()
) -> None:
    catalogue = getattr(server._model_repository, "catalogue", None)
    if not isinstance(catalogue, Catalogue):
        await original(server, models_settings)
        return
    attachment = attachment_of(server)
    rollout = attachment.manage(catalogue)
    serving = asyncio.create_task(original(server, []))
    settings = attachment.settings
    starting = asyncio.create_task(
        rollout.start(models_settings, settings.poll_seconds, settings.exit_on_error)
    )
    await asyncio.wait([serving, starting], return_when=asyncio.FIRST_COMPLETED)
    try:
        if starting.done():
            starting.result()
    except Exception:
        await server.stop()
    finally:
        starting.cancel()
        await serving


async def _stop(original: Any, server: MLServer, sig: int | None = None) -> None:
    # MLServer calls this while it handles a failed start, and then exits with 0.
    failure = sys.exception() if sig is None else None
    attachment = _attachments.get(server)
    if attachment is None:
        await original(server, sig)
    elif not attachment.is_stopping:
        # A program that embeds MLServer may stop it and go on.
        is_exit = sig is not None or isinstance(failure, Exception)
        timer = ExitTimer(attachment.settings.drain_seconds) if is_exit else None
        await attachment.drain(is_signalled=sig is not None)
        await original(server, sig)
        if timer:
            timer.server_has_stopped(exit_code=int(sig is None))
        if isinstance(failure, Exception):
            raise SystemExit(f"error: {logs.last_line(failure)}")
