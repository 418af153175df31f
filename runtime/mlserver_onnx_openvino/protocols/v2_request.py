"""A V2 request, from any transport, to arrays.

Each transport brings its request into V2's JSON layout first. An input's `data` may
then also be a `NumberSpan`, an array of a wider type, or `Raw` bytes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from np_gzip_core.errors import FormatError, LimitError
from np_gzip_core.format import CONTENT_TYPE, unpack
from np_gzip_core.limits import Allowance
from np_gzip_core.streams import Buffer, from_base64
from np_gzip_core.tensors import dtype_of, from_bytes, reserve

from ..core.errors import InvalidRequest, RequestError, TooLarge
from ..core.tensors import Array, Tensors
from .elements import check_nesting, flatten, narrow, to_array
from .json_numbers import NumberSpan

MAX_TENSORS = 1024
MAX_NESTING = 32
BASE64, NP_GZIP = "base64", CONTENT_TYPE
# MLServer's clients mark plain data with the first three.
CONTENT_TYPES = ("np", "str", "pd", BASE64, NP_GZIP)
# Decoding or encoding up to this much costs less than a hand-over to a thread.
INLINE_BYTES = 64 * 1024
_NO_PARAMETERS: Mapping[str, Any] = {}


class NeedsThread(Exception):
    """The request is too much work for the event loop, so a thread must decode it."""


@dataclass(slots=True)
class Raw:
    """A tensor's bytes, from the binary extension or gRPC's raw contents."""

    buffer: Buffer


@dataclass(frozen=True)
class ContentTypes:
    """What the model's settings choose, where a request chooses nothing."""

    model: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class V2Request:
    inputs: Tensors
    parameters: Mapping[str, Any]
    # The name and parameters of each output asked for. Empty: all of them.
    outputs: list[tuple[str, Mapping[str, Any]]]
    decoded_bytes: int


def given_id(message: Mapping[str, Any]) -> str | None:
    found = message.get("id")
    if found in (None, "") and type(parameters := message.get("parameters")) is dict:
        found = parameters.get("id")
    return str(found) if type(found) in (str, int) and found != "" else None


def read_request(
    message: Mapping[str, Any], defaults: ContentTypes, inline: bool
) -> V2Request:
    if type(message.get("id")) not in (str, int, type(None)):
        raise InvalidRequest("expected a string as the request's id")
    parameters = parameters_of(message)
    chosen = parameters.get("content_type")
    allowance, inputs = Allowance(), {}
    if message.get("inputs") is None:
        raise InvalidRequest('expected a list "inputs" in the request')
    for entry in named_entries(message, "inputs"):
        name = entry["name"]
        try:
            if name in inputs:
                raise InvalidRequest("it is given twice")
            content_type = (
                parameters_of(entry).get("content_type")
                or chosen
                or defaults.inputs.get(name, defaults.model)
            )
            inputs[name] = _read_input(entry, content_type, allowance, inline)
        except (FormatError, RequestError) as error:
            raise _located(error, f"input {name!r:.100}") from None
    outputs = [(e["name"], parameters_of(e)) for e in named_entries(message, "outputs")]
    return V2Request(inputs, parameters, outputs, allowance.spent)


def _located(error: FormatError | RequestError, place: str) -> RequestError:
    if isinstance(error, FormatError):
        error = (TooLarge if isinstance(error, LimitError) else InvalidRequest)(
            str(error)
        )
    return error.within(place)


def named_entries(message: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    entries = message.get(key)
    if entries is None:
        return []
    if type(entries) is not list:
        raise InvalidRequest(f'expected a list as "{key}"')
    if len(entries) > MAX_TENSORS:
        raise InvalidRequest(
            f"{len(entries)} {key} are over the limit of {MAX_TENSORS}"
        )
    for entry in entries:
        if type(entry) is not dict or type(entry.get("name")) is not str:
            raise InvalidRequest(
                f'expected each of "{key}" to be an object with a "name"'
            )
    return entries


def parameters_of(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = holder.get("parameters")
    if parameters is None:
        return _NO_PARAMETERS
    if type(parameters) is not dict:
        raise InvalidRequest('expected an object as "parameters"')
    check_content_type(parameters.get("content_type"))
    check_depth(parameters)
    return parameters


def check_content_type(content_type: object) -> None:
    if content_type not in CONTENT_TYPES and content_type not in (None, ""):
        raise InvalidRequest(
            f"expected a content_type among {', '.join(CONTENT_TYPES)}, "
            f"got {content_type!r:.40}"
        )


def check_depth(value: Any, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise InvalidRequest(
            f"parameters are nested beyond the limit of {MAX_NESTING} levels"
        )
    for inner in value.values() if type(value) is dict else value:
        if type(inner) in (dict, list):
            check_depth(inner, depth + 1)


def flag(parameters: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = parameters.get(key)
    if value is None:
        return default
    if type(value) is not bool:
        raise InvalidRequest(
            f"parameter {key!r}: expected true or false, got {value!r:.40}"
        )
    return value


def _read_input(
    entry: Mapping[str, Any],
    content_type: str | None,
    allowance: Allowance,
    inline: bool,
) -> Array:
    dtype, data = dtype_of(entry.get("datatype")), entry.get("data")
    shape = reserve(entry.get("shape"), dtype, allowance)
    if data is None:
        raise InvalidRequest(
            'expected "data", or binary data and an Inference-Header-Content-Length'
        )
    if content_type == NP_GZIP:
        if inline and (dtype.hasobject or allowance.spent > INLINE_BYTES):
            raise NeedsThread
        if type(data) is NumberSpan and not math.prod(shape):
            return data.read(dtype, shape)
        return unpack(
            data.buffer if type(data) is Raw else data, dtype, shape, allowance
        )
    if type(data) is Raw:
        if inline and dtype.hasobject and len(data.buffer) > INLINE_BYTES:
            raise NeedsThread
        array = from_bytes(data.buffer, dtype, shape, allowance)
    elif type(data) is NumberSpan:
        array = data.read(dtype, shape)
    elif type(data) is np.ndarray:
        check_nesting([len(data)], shape)
        array = narrow(data, dtype).reshape(shape)
    else:
        values, nesting = flatten(data if type(data) is list else [data])
        array = to_array(values, dtype)
        check_nesting(nesting, shape)
        array = array.reshape(shape)
        if dtype.hasobject:
            allowance.spend(sum(map(len, array.flat)))
    if content_type == BASE64 and dtype.hasobject:
        decoded = np.fromiter(map(from_base64, array.flat), object, array.size)
        return decoded.reshape(shape)
    return array
