"""V2 over gRPC."""

import functools
import struct
from collections.abc import Mapping
from typing import Any

import cachetools
import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from np_gzip_core.streams import Buffer
from np_gzip_core.tensors import datatype_of

from ...core.errors import InvalidRequest
from ...core.tensors import Array
from ..json_body import check_key_count
from .grpc_messages import pb
from .request import MAX_CACHED_HEADER_BYTES, MAX_TENSORS, NP_GZIP
from .response import Output, V2Response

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
_LENGTH_DELIMITED = 2
_VARINT = 0
_FIXED64 = 1
_MAX_FIELDS = 4 * MAX_TENSORS
_ID_TAG = 3 << 3 | _LENGTH_DELIMITED
_INPUT_TAG = 5 << 3 | _LENGTH_DELIMITED
_RAW_INPUT_TAG = 7 << 3 | _LENGTH_DELIMITED
# Triton's clients send these types of parameter, which MLServer's messages lack.
_DOUBLE_PARAM = 4
_UINT64_PARAM = 5

# This has an output's name, datatype, shape and content type.
_OutputHeader = tuple[str, str, tuple[int, ...], str | None]


# Most requests end in the raw contents of their one input. By a request's length, this
# has the bytes before those contents, and the request without them. Only the event loop
# uses it.
_recent_heads = cachetools.FIFOCache[int, tuple[bytes, bytes]](256)


def split_request(wire: Buffer) -> tuple[Buffer, str, list[memoryview]]:
    """Returns a request without its id and raw contents, its id, and views of those
    contents.

    protobuf would copy the contents.
    """
    view = memoryview(wire)
    if recent := _recent_heads.get(len(wire)):
        prefix, known_head = recent
        if view[: len(prefix)] == prefix:
            return known_head, "", [view[len(prefix) :]]
    head, taken = _without(view, (_ID_TAG, _RAW_INPUT_TAG))
    ids = taken[_ID_TAG]
    raws = taken[_RAW_INPUT_TAG]
    if len(raws) == 1 and not ids and len(head) <= MAX_CACHED_HEADER_BYTES:
        prefix = bytes(view[: len(view) - len(raws[0])])
        if prefix.startswith(head) and prefix[len(head)] == _RAW_INPUT_TAG:
            _recent_heads[len(wire)] = prefix, bytes(head)
    try:
        return head, str(ids[-1], "utf-8") if ids else "", raws
    except UnicodeDecodeError:
        raise InvalidRequest("expected UTF-8 as the request's id") from None


def envelope(wire: Buffer) -> Buffer:
    """A request without its inputs."""
    return _without(memoryview(wire), (_INPUT_TAG, _INPUT_TAG))[0]


def _without(
    view: memoryview, tags: tuple[int, int]
) -> tuple[Buffer, dict[int, list[memoryview]]]:
    """Returns a message without two of its fields, and the values of those fields.

    An unusual message is left whole, for protobuf to read or refuse.
    """
    kept = []
    position = 0
    length = len(view)
    taken: dict[int, list[memoryview]] = {tags[0]: [], tags[1]: []}
    for _ in range(_MAX_FIELDS):
        if position + 1 >= length:
            break
        tag = view[position]
        size = view[position + 1]
        start = position + 2
        if size >= 0x80:
            size, start = _varint(view, position + 1)
        if tag & 0x87 != _LENGTH_DELIMITED:
            break
        if tag in taken:
            taken[tag].append(view[start : start + size])
        else:
            kept.append(view[position : start + size])
        position = start + size
    else:
        raise InvalidRequest(
            f"the request's tensors and parameters are over the limit of {MAX_TENSORS}"
        )
    if position != length:
        return view, {tag: [] for tag in tags}
    return b"".join(kept), taken


def _varint(wire: Buffer, position: int) -> tuple[int, int]:
    """Returns a length and the index after it.

    An invalid length exceeds the message.
    """
    value = 0
    shift = 0
    for byte in wire[position : position + 5]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    return len(wire), position


def parse(wire: Buffer) -> Any:
    try:
        return pb.ModelInferRequest.FromString(wire)
    except DecodeError:
        raise InvalidRequest("the message is not a ModelInferRequest") from None


def to_v2(request: Any, raws: list[memoryview]) -> dict[str, Any]:
    if max(len(request.inputs), len(request.outputs)) > MAX_TENSORS:
        raise InvalidRequest(
            f"the request's tensors are over the limit of {MAX_TENSORS}"
        )
    raws = raws or [memoryview(raw) for raw in request.raw_input_contents]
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
    check_key_count(parameters)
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


def _data(tensor: Any, raw: memoryview | None) -> Any:
    filled = [field.name for field, _ in tensor.contents.ListFields()]
    place = f"input {tensor.name!r:.100}"
    if raw is not None:
        if filled:
            raise InvalidRequest(
                f"{place}: expected contents or raw_input_contents, got both"
            )
        return raw
    datatype = tensor.datatype.upper()
    if not filled or datatype not in _FIELD_OF:
        return []
    if filled == ["bytes_contents"]:
        chunks = tensor.contents.bytes_contents[:]
        return (
            memoryview(chunks[0])
            if datatype != "BYTES" and len(chunks) == 1
            else chunks
        )
    if filled != [_FIELD_OF[datatype]]:
        raise InvalidRequest(
            f"{place}: expected {datatype} in {_FIELD_OF[datatype]}, "
            f"got {' and '.join(filled)}"
        )
    return _typed(tensor.contents, filled[0])


def _typed(contents: Any, field: str) -> Array:
    values = getattr(contents, field)
    dtype = np.dtype(_DTYPE_OF[field])
    if dtype.kind != "f":
        return np.fromiter(values, dtype, len(values))
    # Floats are packed as numpy holds them, at the end of the one field that is set.
    contents.DiscardUnknownFields()
    packed = contents.SerializeToString()
    return np.frombuffer(
        packed, dtype, offset=len(packed) - len(values) * dtype.itemsize
    )


def write_response(response: V2Response, raw: bool) -> bytes:
    outputs = response.outputs
    # A reply is all raw or all typed, and no typed field holds FP16.
    if raw or any(
        o.array.dtype == np.float16 and o.content_type != NP_GZIP for o in outputs
    ):
        tensors = []
        contents = []
        for output in outputs:
            tensors.append(_describe(output))
            contents.append(bytes(output.as_bytes()))
        # To protobuf, two serialised messages in a row are one with the fields of both.
        rest = pb.ModelInferResponse(id=response.id, raw_output_contents=contents)
        head = _serialised_head(response.model, response.version, *tensors)
        return head + bytes(rest.SerializeToString())
    message = _head(response.model, response.version, *map(_describe, outputs))
    message.id = response.id
    for output, tensor in zip(outputs, message.outputs, strict=True):
        if output.content_type == NP_GZIP:
            tensor.contents.bytes_contents.append(output.as_bytes())
        else:
            field = getattr(tensor.contents, _FIELD_OF[tensor.datatype])
            field.extend(output.array.ravel().tolist())
    return bytes(message.SerializeToString())


def _describe(output: Output) -> _OutputHeader:
    array = output.array
    return output.name, datatype_of(array), array.shape, output.content_type


def _head(model: str, version: str | None, *tensors: _OutputHeader) -> Any:
    """A response without its id and values."""
    message = pb.ModelInferResponse(model_name=model, model_version=version or "")
    for name, datatype, shape, content_type in tensors:
        tensor = message.outputs.add(name=name, datatype=datatype, shape=shape)
        if content_type:
            tensor.parameters["content_type"].string_param = content_type
    return message


@functools.lru_cache(256)
def _serialised_head(model: str, version: str | None, *tensors: _OutputHeader) -> bytes:
    return bytes(_head(model, version, *tensors).SerializeToString())
