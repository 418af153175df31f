"""Asks another runtime's model, for a request that came on one of Triton's streams."""

from collections.abc import AsyncIterator
from typing import Any

from mlserver import MLModel
from mlserver.errors import MLServerError
from mlserver.grpc import dataplane_pb2 as pb
from mlserver.grpc.converters import (
    ModelInferRequestConverter,
    ModelInferResponseConverter,
)
from mlserver.grpc.utils import to_headers
from mlserver.handlers import DataPlane
from mlserver.parallel.model import ParallelModel
from mlserver.utils import insert_headers

from ..core.errors import InvalidRequest, RequestError
from .adapter import ServedModel
from .registry import ModelRegistry

_ANSWERING_ONCE = (MLModel.predict_stream, ServedModel.predict_stream)


async def ask_other(
    plane: DataPlane, models: ModelRegistry, request: Any, context: Any
) -> AsyncIterator[Any]:
    """Yields each response of another runtime's model, and whether it is the last."""
    name = request.model_name
    version = request.model_version
    model = models.find(name, version)
    inner = model._model if isinstance(model, ParallelModel) else model
    payload = ModelInferRequestConverter.to_types(request)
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
