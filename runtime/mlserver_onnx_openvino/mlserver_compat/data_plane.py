"""Makes the data plane's answers about health, versions and extensions true."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from mlserver import MLModel
from mlserver.cloudevents import CloudEventsMiddleware
from mlserver.errors import MLServerError, ModelNotFound
from mlserver.handlers import DataPlane
from mlserver.types import MetadataModelResponse, MetadataServerResponse

from ..transports.exchange import header_safe
from ..transports.site import Site
from .patching import around
from .registry import ModelRegistry, is_ours

_EXTENSIONS = ("binary_tensor_data", "classification")


def amend(
    plane: DataPlane, site: Site, models: ModelRegistry, is_ready: Callable[[], bool]
) -> None:
    @around(plane, "ready")
    async def ready(_: Any) -> bool:
        return is_ready()

    @around(plane, "model_ready")
    async def model_ready(original: Any, name: str, version: str | None = None) -> bool:
        if not models.find(name, version) and models.is_loading(name, version):
            return False
        return await original(name, version) and not site.draining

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
            raise MLServerError(str(site.absence(name, version)), 503)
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


def install() -> None:
    @around(CloudEventsMiddleware, "_get_headers")
    def headers(original: Any, *arguments: Any) -> dict[str, str]:
        """A request's id goes into these as it came, and can break the reply."""
        return {key: header_safe(value) for key, value in original(*arguments).items()}
