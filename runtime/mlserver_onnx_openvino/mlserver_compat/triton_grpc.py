"""The gRPC methods that Triton has and MLServer lacks, or answers differently."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from mlserver.errors import ModelNotFound
from mlserver.grpc import dataplane_pb2 as pb
from mlserver.grpc.servicers import InferenceServicer
from mlserver.handlers import DataPlane, ModelRepositoryHandlers

from ..config.triton.schema import message_class
from ..core.errors import RequestError
from ..serving.metrics import metrics
from ..transports.context import DescribedModels
from ..transports.grpc.status import CODES, status_details
from ..transports.triton.configuration import describe_config
from ..transports.triton.messages import refuse_parameters
from ..transports.triton.statistics import describe_statistics


class Servicer(InferenceServicer):
    def __init__(
        self,
        data_plane: DataPlane,
        repository: ModelRepositoryHandlers,
        models: DescribedModels,
    ) -> None:
        super().__init__(data_plane, repository)
        self._served = models

    def added_methods(self) -> dict[str, Any]:
        async def config(name: str, version: str | None) -> Any:
            model_config = describe_config(self._served.described(name, version))
            return message_class("ModelConfigResponse")(config=model_config)

        async def statistics(name: str, version: str | None) -> Any:
            await metrics().refresh()
            return describe_statistics(self._served.all_described(name, version))

        return {
            "ModelConfig": _about_model(config),
            "ModelStatistics": _about_model(statistics),
        }

    async def ModelReady(self, request: Any, context: Any) -> Any:
        try:
            return await super().ModelReady(request, context)
        except ModelNotFound:
            return pb.ModelReadyResponse(ready=False)

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Any:
        await _refuse_parameters("load", request, context)
        return await super().RepositoryModelLoad(request, context)

    async def RepositoryModelUnload(self, request: Any, context: Any) -> Any:
        await _refuse_parameters("unload", request, context)
        return await super().RepositoryModelUnload(request, context)


def _about_model(describe: Callable[[str, str | None], Awaitable[Any]]) -> Any:
    """Makes a method whose request names a model, like a `ModelReadyRequest`."""

    async def method(request: Any, context: Any) -> Any:
        try:
            return await describe(request.name, request.version or None)
        except RequestError as error:
            await context.abort(CODES[error.status], status_details(error))

    return grpc.unary_unary_rpc_method_handler(
        method, pb.ModelReadyRequest.FromString, lambda reply: reply.SerializeToString()
    )


async def _refuse_parameters(action: str, request: Any, context: Any) -> None:
    """Refuses load parameters.

    MLServer's message has no field for them, but keeps their bytes.
    """
    kind = message_class("RepositoryModelLoadRequest")
    parameters = kind.FromString(request.SerializeToString()).parameters
    values = {
        key: value.bool_param if value.HasField("bool_param") else value
        for key, value in parameters.items()
    }
    try:
        refuse_parameters(action, values)
    except RequestError as error:
        await context.abort(CODES[error.status], status_details(error))
