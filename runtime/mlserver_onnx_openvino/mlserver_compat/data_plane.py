"""Corrects what MLServer's data plane says about health, versions and extensions."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any

from mlserver import MLModel, ModelSettings, Settings
from mlserver.cloudevents import CloudEventsMiddleware
from mlserver.errors import MLServerError, ModelNotFound
from mlserver.handlers import DataPlane
from mlserver.types import (
    InferenceResponse,
    MetadataModelResponse,
    MetadataServerResponse,
)

from ..transports.context import EventHeaders, ServerContext
from ..transports.headers import header_safe
from .adapter import is_ours
from .patching import around
from .registry import ModelRegistry

# These have the names that Triton gives them.
_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration"),
    *("model_repository", "parameters", "statistics"),
)


def amend(
    plane: DataPlane,
    context: ServerContext,
    models: ModelRegistry,
    is_ready: Callable[[], bool],
) -> None:
    @around(plane, "ready")
    async def ready(_: Any) -> bool:
        return is_ready()

    @around(plane, "model_ready")
    async def model_ready(original: Any, name: str, version: str | None = None) -> bool:
        if not models.find(name, version) and models.is_loading(name, version):
            return False
        return await original(name, version) and not context.draining

    @around(plane, "metadata")
    async def metadata(original: Any) -> MetadataServerResponse:
        response: MetadataServerResponse = await original()
        response.extensions = list(dict.fromkeys([*response.extensions, *_EXTENSIONS]))
        return response

    @around(plane, "model_metadata")
    async def model_metadata(
        original: Any, name: str, version: str | None = None
    ) -> MetadataModelResponse:
        model = models.find(name, version)
        if model is None and models.is_loading(name, version):
            raise MLServerError(str(models.why_unavailable(name, version)), 503)
        response: MetadataModelResponse = await original(name, version)
        if model and is_ours(model):
            response.versions = models.versions(name)
        return response

    @around(plane, "_infer_contextmanager")
    @contextlib.asynccontextmanager
    async def infer_context(
        original: Any, name: str, version: str | None = None
    ) -> AsyncIterator[MLModel]:
        # The original makes metric labels of any name, before it looks for the model.
        if models.find(name, version) is None:
            raise ModelNotFound(name, version)
        async with original(name, version) as model:
            yield model


def event_headers(settings: Settings) -> Callable[[str], EventHeaders]:
    """Returns a function from a model's name to the headers that MLServer would send
    for it.
    """
    middleware = CloudEventsMiddleware(settings)

    @functools.lru_cache(1024)
    def for_model(name: str) -> EventHeaders:
        response = InferenceResponse(model_name=name, outputs=[])
        middleware.response_middleware(
            response, ModelSettings.model_construct(name=name)
        )
        headers = getattr(response.parameters, "headers", {})
        return tuple(
            (key.lower().encode(), value.encode()) for key, value in headers.items()
        )

    return for_model


def install() -> None:
    @around(CloudEventsMiddleware, "_get_headers")
    def headers(original: Any, *arguments: Any) -> dict[str, str]:
        """The original copies a request's id into headers, where it may be invalid."""
        return {key: header_safe(value) for key, value in original(*arguments).items()}
