"""Makes MLServer's gRPC converters put `np_gzip` chunks in `bytes_contents`.

They choose a field by the datatype, so they would put the chunks among the floats.
Tensors of any other content type pass through untouched.
"""

from typing import Any

from mlserver.grpc.converters import (
    InferInputTensorConverter,
    InferOutputTensorConverter,
)

from np_gzip_core.format import CONTENT_TYPE, gzip_bytes


def extend_converters() -> None:
    for converter in (InferInputTensorConverter, InferOutputTensorConverter):
        _extend(converter)


def _extend(converter: Any) -> None:
    original = converter.from_types

    def from_types(tensor: Any) -> Any:
        if getattr(tensor.parameters, "content_type", None) != CONTENT_TYPE:
            return original(tensor)
        data = getattr(tensor.data, "root", tensor.data)
        message = original(tensor.model_copy(update={"data": []}))
        chunks = data if isinstance(data, list) else [data]
        message.contents.bytes_contents.extend(map(gzip_bytes, chunks))
        return message

    converter.from_types = staticmethod(from_types)
