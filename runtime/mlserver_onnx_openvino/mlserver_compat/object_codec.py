"""V2 as MLServer's own objects: Kafka, streams and direct calls."""

from typing import Any

import numpy as np
from mlserver.types import InferenceRequest, InferenceResponse

from ..core.caller import Caller, current_caller
from ..protocols.interface import ModelInterface
from ..protocols.v2.codec import V2Codec
from ..protocols.v2.layouts import RequestLayout, read_layout
from ..protocols.v2.request import NP_GZIP, given_id
from ..protocols.v2.response import Output, V2Response


class ObjectCodec(V2Codec[InferenceResponse]):
    def __init__(self, request: InferenceRequest) -> None:
        parameters = dict(request.parameters or {})
        headers = parameters.get("headers") or {}
        super().__init__(
            given_id({"id": request.id, "parameters": parameters})
            or headers.get("x-request-id")
        )
        self._request = request
        self.caller = current_caller.get() or Caller.of(headers, None)

    def _read(self, model: ModelInterface) -> tuple[RequestLayout, list[Any]]:
        return read_layout(model, _to_v2(self._request), raw=False)

    def _write(self, response: V2Response) -> InferenceResponse:
        outputs = [{**o.header(), "data": _values(o)} for o in response.outputs]
        fields = {**response.header(), "outputs": outputs}
        return InferenceResponse.model_validate(fields)


def _to_v2(request: InferenceRequest) -> dict[str, Any]:
    inputs = [
        {
            "name": tensor.name,
            "datatype": getattr(tensor.datatype, "value", tensor.datatype),
            "shape": tensor.shape,
            "parameters": _parameters(tensor),
            "data": _data(getattr(tensor.data, "root", tensor.data)),
        }
        for tensor in request.inputs
    ]
    outputs = [
        # MLServer does not validate on assignment, and clients assign dicts here.
        tensor
        if isinstance(tensor, dict)
        else {"name": tensor.name, "parameters": _parameters(tensor)}
        for tensor in request.outputs or []
    ]
    return {
        "id": request.id,
        "inputs": inputs,
        "outputs": outputs,
        "parameters": _parameters(request),
    }


def _parameters(holder: Any) -> dict[str, Any]:
    parameters = dict(holder.parameters or {})
    return {
        key: value
        for key, value in parameters.items()
        if key != "headers" and key[:1] != "_"
    }


def _data(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return data.tolist()
    return list(data) if isinstance(data, tuple) else data


def _values(output: Output) -> Any:
    return (
        output.as_chunks()
        if output.content_type == NP_GZIP
        else output.array.ravel().tolist()
    )
