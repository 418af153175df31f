"""The gRPC methods that Triton has and MLServer lacks, or answers differently."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from mlserver import MLModel
from mlserver.errors import MLServerError, ModelNotFound
from mlserver.grpc import dataplane_pb2 as pb
from mlserver.grpc.converters import (
    ModelInferRequestConverter,
    ModelInferResponseConverter,
)
from mlserver.grpc.servicers import InferenceServicer
from mlserver.grpc.utils import to_headers
from mlserver.handlers import DataPlane, ModelRepositoryHandlers
from mlserver.parallel.model import ParallelModel
from mlserver.utils import insert_headers

from ..core.errors import InvalidRequest, RequestError
from ..core.triton.schema import message_class
from ..transports.grpc.status import CODES, status_details
from ..transports.triton.configuration import describe_config
from ..transports.triton.messages import refuse_parameters
from ..transports.triton.statistics import describe_statistics
from .adapter import ServedModel
from .registry import ModelRegistry

_ANSWERING_ONCE = (MLModel.predict_stream, ServedModel.predict_stream)


class Servicer(InferenceServicer):
    def __init__(
        self,
        data_plane: DataPlane,
        repository: ModelRepositoryHandlers,
        models: ModelRegistry,
    ) -> None:
        super().__init__(data_plane, repository)
        self._plane, self._served = data_plane, models

    def added_methods(self) -> dict[str, Any]:
        def config(name: str, version: str | None) -> Any:
            found = describe_config(self._served.described(name, version))
            return message_class("ModelConfigResponse")(config=found)

        def statistics(name: str, version: str | None) -> Any:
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

    async def ask_other(self, request: Any, context: Any) -> AsyncIterator[Any]:
        """Each response of another runtime's model, and whether it is the last."""
        name, version = request.model_name, request.model_version
        model = self._served.find(name, version)
        inner = model._model if isinstance(model, ParallelModel) else model
        plane, payload = self._plane, ModelInferRequestConverter.to_types(request)
        insert_headers(payload, to_headers(context))

        async def payloads() -> AsyncIterator[Any]:
            yield payload

        def convert(result: Any) -> Any:
            return ModelInferResponseConverter.from_types(result, use_raw=True)

        try:
            if getattr(type(inner), "predict_stream", None) in _ANSWERING_ONCE:
                yield convert(await plane.infer(payload, name, version)), True
                return
            async for result in plane.infer_stream(payloads(), name, version):
                yield convert(result), False
            yield pb.ModelInferResponse(model_name=name, id=request.id), True
        except MLServerError as error:
            kind = InvalidRequest if error.status_code < 500 else RequestError
            raise kind(str(error)) from None


def _about_model(describe: Callable[[str, str | None], Any]) -> Any:
    """Both methods' requests have the fields of a `ModelReadyRequest`."""

    async def method(request: Any, context: Any) -> Any:
        try:
            return describe(request.name, request.version or None)
        except RequestError as error:
            await context.abort(CODES[error.status], status_details(error))

    return grpc.unary_unary_rpc_method_handler(
        method, pb.ModelReadyRequest.FromString, lambda reply: reply.SerializeToString()
    )


async def _refuse_parameters(action: str, request: Any, context: Any) -> None:
    """MLServer's message has no field for them, but keeps their bytes."""
    kind = message_class("RepositoryModelLoadRequest")
    given = kind.FromString(request.SerializeToString()).parameters
    values = {
        key: value.bool_param if value.HasField("bool_param") else value
        for key, value in given.items()
    }
    try:
        refuse_parameters(action, values)
    except RequestError as error:
        await context.abort(CODES[error.status], status_details(error))
