"""V2 over gRPC."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from mlserver.grpc import dataplane_pb2 as pb

from np_gzip_core.streams import Buffer

from ..core.errors import InvalidRequest
from ..core.tensors import Array
from .v2_request import INLINE_BYTES, MAX_TENSORS, NP_GZIP, Raw
from .v2_response import V2Response

_FIELD_OF = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    # V2 gives FP16 no field. Its values may come as FP32, or its bytes as bytes.
    "FP16": "fp32_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_DTYPE_OF = {
    "bool_contents": "?",
    "int_contents": "<i4",
    "int64_contents": "<i8",
    "uint_contents": "<u4",
    "uint64_contents": "<u8",
    "fp32_contents": "<f4",
    "fp64_contents": "<f8",
}
_LENGTH_DELIMITED, _VARINT, _FIXED64 = 2, 0, 1
_MOST_FIELDS = 4 * MAX_TENSORS
_INPUT_TAG = 5 << 3 | _LENGTH_DELIMITED
_RAW_INPUT_TAG = 7 << 3 | _LENGTH_DELIMITED
# Kinds of parameter that Triton's clients send and MLServer's messages lack.
_DOUBLE_PARAM, _UINT64_PARAM = 4, 5


def split_raw(wire: Buffer) -> tuple[Buffer, list[Buffer]]:
    """Split off a request's raw contents as views, because protobuf would copy them."""
    if len(wire) <= INLINE_BYTES:
        return wire, []
    return _without(wire, _RAW_INPUT_TAG)


def envelope(wire: Buffer) -> Buffer:
    """A request without its inputs."""
    return _without(wire, _INPUT_TAG)[0]


def _without(wire: Buffer, unwanted: int) -> tuple[Buffer, list[Buffer]]:
    """Take one field out of a message. An unusual message is left to protobuf."""
    view, kept, taken, at = memoryview(wire), list[Buffer](), list[Buffer](), 0
    for _ in range(_MOST_FIELDS):
        if at == len(wire):
            return b"".join(kept) if taken else wire, taken
        tag = wire[at]
        size, start = _varint(wire, at + 1)
        if tag & 0x87 != _LENGTH_DELIMITED or start + size > len(wire):
            return wire, []
        if tag == unwanted:
            taken.append(view[start : start + size])
        else:
            kept.append(view[at : start + size])
        at = start + size
    raise InvalidRequest(
        f"the request's tensors and parameters are over the limit of {MAX_TENSORS}"
    )


def _varint(wire: Buffer, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(wire[at : at + 5]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    return len(wire), at


def parse(wire: Buffer) -> Any:
    try:
        return pb.ModelInferRequest.FromString(wire)
    except DecodeError:
        raise InvalidRequest("the message is not a ModelInferRequest") from None


def to_v2(request: Any, raws: list[Buffer]) -> dict[str, Any]:
    if max(len(request.inputs), len(request.outputs)) > MAX_TENSORS:
        raise InvalidRequest(
            f"the request's tensors are over the limit of {MAX_TENSORS}"
        )
    raws = raws or list(request.raw_input_contents)
    if raws and len(raws) != len(request.inputs):
        raise InvalidRequest(
            f"expected raw_input_contents for each of {len(request.inputs)} inputs, "
            f"got {len(raws)}"
        )
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape[:64],
            "parameters": read_parameters(tensor.parameters),
            "data": _data(tensor, raws[index] if raws else None),
        }
        for index, tensor in enumerate(request.inputs)
    ]
    outputs = [
        {"name": tensor.name, "parameters": read_parameters(tensor.parameters)}
        for tensor in request.outputs
    ]
    return {
        "inputs": inputs,
        "outputs": outputs,
        "parameters": read_parameters(request.parameters),
    }


def read_parameters(parameters: Mapping[str, Any]) -> dict[str, Any] | None:
    return (
        {key: _value(held) for key, held in parameters.items()} if parameters else None
    )


def _value(parameter: Any) -> Any:
    if kind := parameter.WhichOneof("parameter_choice"):
        return getattr(parameter, kind)
    for field in UnknownFieldSet(parameter):
        if (field.field_number, field.wire_type) == (_DOUBLE_PARAM, _FIXED64):
            return struct.unpack("<d", struct.pack("<Q", field.data))[0]
        if (field.field_number, field.wire_type) == (_UINT64_PARAM, _VARINT):
            return field.data
    return None


def _data(tensor: Any, raw: Buffer | None) -> Any:
    filled = [field.name for field, _ in tensor.contents.ListFields()]
    place = f"input {tensor.name!r:.100}"
    if raw is not None:
        if filled:
            raise InvalidRequest(
                f"{place}: expected contents or raw_input_contents, got both"
            )
        return Raw(raw)
    datatype = tensor.datatype.upper()
    if not filled or datatype not in _FIELD_OF:
        return []
    if filled == ["bytes_contents"]:
        chunks = tensor.contents.bytes_contents[:]
        return Raw(chunks[0]) if datatype != "BYTES" and len(chunks) == 1 else chunks
    if filled != [_FIELD_OF[datatype]]:
        raise InvalidRequest(
            f"{place}: expected {datatype} in {_FIELD_OF[datatype]}, "
            f"got {' and '.join(filled)}"
        )
    return _typed(tensor.contents, filled[0])


def _typed(contents: Any, field: str) -> Array:
    values, dtype = getattr(contents, field), np.dtype(_DTYPE_OF[field])
    if dtype.kind != "f":
        return np.fromiter(values, dtype, len(values))
    # Floats are packed as numpy holds them, at the end of the one field that is set.
    contents.DiscardUnknownFields()
    packed = contents.SerializeToString()
    return np.frombuffer(
        packed, dtype, offset=len(packed) - len(values) * dtype.itemsize
    )


def write_response(response: V2Response, raw: bool) -> bytes:
    message = pb.ModelInferResponse(
        model_name=response.model, model_version=response.version or "", id=response.id
    )
    # A reply is all raw or all typed, and no typed field holds FP16.
    raw = raw or any(
        o.array.dtype == np.float16 and o.content_type != NP_GZIP
        for o in response.outputs
    )
    for output in response.outputs:
        header = output.header()
        tensor = message.outputs.add(
            name=output.name, datatype=header["datatype"], shape=header["shape"]
        )
        if output.content_type:
            tensor.parameters["content_type"].string_param = output.content_type
        if raw:
            message.raw_output_contents.append(bytes(output.as_bytes()))
        elif output.content_type == NP_GZIP:
            tensor.contents.bytes_contents.append(output.as_bytes())
        else:
            field = getattr(tensor.contents, _FIELD_OF[header["datatype"]])
            field.extend(output.array.ravel().tolist())
    return bytes(message.SerializeToString())
