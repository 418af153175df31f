"""Does what `mlserver start` does, with the settings that suit our models."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlserver.cli.serve import load_settings
from mlserver.logging import configure_logger
from mlserver.repository.factory import ModelRepositoryFactory
from mlserver.server import MLServer
from mlserver.settings import Settings
from mlserver.utils import install_uvloop_event_loop
from pydantic import ValidationError

from ..config.settings_files import Values
from ..core.errors import LoadError
from ..core.validation import describe_invalid
from ..protocols.interface import ModelInterface
from .install import attachment_of, install
from .startup import abort_start

# It takes the server's URL, whether that needs an API key, and its models.
Announce = Callable[[str, bool, Sequence[ModelInterface]], None]
_REPOSITORY = "MLSERVER_MODEL_REPOSITORY_IMPLEMENTATION"
# The keys of settings.json, and of model-settings.json, that a command line may set.
MLSERVER_KEYS = tuple(Settings.model_fields)
MODEL_KEYS = ("max_batch_size", "max_batch_time")
_DEFAULTS = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}


def check_server_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns these keys of a settings.json, with the types that MLServer wants."""
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise LoadError(describe_invalid(error, "--set")) from None
    return {key: getattr(settings, key) for key in values}


def run_server(
    root: Path, chosen: Mapping[str, Any], for_models: Values, announce: Announce
) -> None:
    """Runs a server.

    `chosen` overrides settings.json and the environment, and `for_models` each
    model-settings.json.
    """
    os.environ.setdefault(_REPOSITORY, "mlserver_onnx_openvino.VersionedRepository")
    configure_logger()
    install_uvloop_event_loop()
    asyncio.run(_run(root, chosen, for_models, announce))


async def _run(
    root: Path, chosen: Mapping[str, Any], for_models: Values, announce: Announce
) -> None:
    settings, models = await load_settings(str(root))
    unset = {k: v for k, v in _DEFAULTS.items() if k not in settings.model_fields_set}
    for key, value in (unset | dict(chosen)).items():
        setattr(settings, key, value)
    if for_models:
        settings.model_repository_implementation_args = {"overrides": for_models}
        try:
            repository = ModelRepositoryFactory.resolve_model_repository(settings)
        except TypeError:
            raise LoadError(
                "options for the models need VersionedRepository, but the settings "
                "name another model_repository_implementation"
            ) from None
        models = await repository.list()
    install()
    server = MLServer(settings)

    async def announce_when_ready() -> None:
        attachment = attachment_of(server)
        while not attachment.is_ready():
            if problem := attachment.why_nothing_is_served():
                abort_start(server, problem)
            await asyncio.sleep(0.05)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        host = f"[{host.strip('[]')}]" if ":" in host else host
        scheme = "https" if attachment.settings.tls_cert else "http"
        served = [handle.interface for handle in attachment.models.handles()]
        has_key = bool(attachment.settings.api_key)
        announce(f"{scheme}://{host}:{settings.http_port}", has_key, served)

    announcing = asyncio.create_task(announce_when_ready())
    try:
        await server.start(models)
    finally:
        announcing.cancel()
