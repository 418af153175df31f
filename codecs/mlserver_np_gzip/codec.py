"""`np_gzip` behind MLServer's codec interfaces."""

from typing import Any, TypeVar

import numpy as np
from mlserver.codecs import InputCodec, register_input_codec, register_request_codec
from mlserver.codecs.errors import CodecError
from mlserver.codecs.utils import SingleInputRequestCodec
from mlserver.types import Parameters, RequestInput, ResponseOutput

from np_gzip_core.errors import FormatError, LimitError
from np_gzip_core.format import CONTENT_TYPE, pack, unpack
from np_gzip_core.limits import Allowance
from np_gzip_core.streams import to_base64
from np_gzip_core.tensors import Array, datatype_of, dtype_of, reserve

from ._grpc import extend_converters

_Tensor = TypeVar("_Tensor", RequestInput, ResponseOutput)

extend_converters()


# Neither class overrides `can_encode` or `TypeHint`. If they claimed arrays, MLServer
# would find two codecs for every array of every runtime in the server.
@register_input_codec
class NumpyGzipCodec(InputCodec):
    """One array as base64(gzip(little-endian, row-major bytes))."""

    ContentType = CONTENT_TYPE

    @classmethod
    def encode_input(cls, name: str, payload: Any, **kwargs: Any) -> RequestInput:
        return _encode(RequestInput, name, payload)

    @classmethod
    def encode_output(cls, name: str, payload: Any, **kwargs: Any) -> ResponseOutput:
        return _encode(ResponseOutput, name, payload)

    @classmethod
    def decode_input(cls, request_input: RequestInput) -> Array:
        return _decode(request_input)

    @classmethod
    def decode_output(cls, response_output: ResponseOutput) -> Array:
        return _decode(response_output)


@register_request_codec
class NumpyGzipRequestCodec(SingleInputRequestCodec):
    """A request or response that holds exactly one `np_gzip` tensor."""

    InputCodec = NumpyGzipCodec
    ContentType = CONTENT_TYPE


def _encode(kind: type[_Tensor], name: str, payload: Any) -> _Tensor:
    array = np.asarray(payload)
    try:
        fields = {"datatype": datatype_of(array), "data": [to_base64(pack(array))]}
    except FormatError as error:
        raise CodecError(f"tensor {name!r}: {error}") from None
    parameters = Parameters(content_type=CONTENT_TYPE)
    return kind.model_validate(
        {"name": name, "shape": array.shape, "parameters": parameters, **fields}
    )


def _decode(tensor: RequestInput | ResponseOutput) -> Array:
    allowance = Allowance()
    try:
        dtype = dtype_of(getattr(tensor.datatype, "value", tensor.datatype))
        reserve(tensor.shape, dtype, allowance)
        data = getattr(tensor.data, "root", tensor.data)
        return unpack(data, dtype, tensor.shape, allowance)
    except FormatError as error:
        refusal = CodecError(f"tensor {tensor.name!r}: {error}")
        refusal.status_code = 413 if isinstance(error, LimitError) else 400
        raise refusal from None
