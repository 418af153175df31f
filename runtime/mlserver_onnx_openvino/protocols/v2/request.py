"""The header of a V2 request: everything in it but the values of its tensors.

Each protocol first converts its message to the form that V2 has in JSON.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from np_gzip_core.errors import FormatError, LimitError
from np_gzip_core.format import CONTENT_TYPE
from np_gzip_core.limits import Allowance
from np_gzip_core.tensors import dtype_of, reserve

from ...core.errors import InvalidRequest, RequestError, TooLarge
from ..interface import ContentTypes

MAX_TENSORS = 1024
MAX_NESTING = 32
BASE64 = "base64"
NP_GZIP = CONTENT_TYPE
# MLServer's clients mark plain data with these. `np` and `pd` also allow conversions.
NUMPY = "np"
PLAIN = "str"
PANDAS = "pd"
TABULAR = (NUMPY, PANDAS)
CONTENT_TYPES = (NUMPY, PLAIN, PANDAS, BASE64, NP_GZIP)
# Only a header of up to this many bytes is cached.
MAX_CACHED_HEADER_BYTES = 2048
_NO_PARAMETERS: Mapping[str, Any] = {}


@dataclass(frozen=True, slots=True)
class InputHeader:
    name: str
    dtype: np.dtype[Any]
    shape: Sequence[int]
    content_type: str | None
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class RequestHeader:
    inputs: list[InputHeader]
    parameters: Mapping[str, Any]
    # The name and the parameters of each requested output. If this is empty, all are
    # returned.
    outputs: list[tuple[str, Mapping[str, Any]]]
    # What the inputs will take once decoded, as far as their shapes tell.
    declared_bytes: int
    # The content type of the whole request, and whether it or any input's is `np` or
    # `pd`.
    content_type: str | None
    is_tabular: bool


def given_id(message: Mapping[str, Any]) -> str | None:
    value = message.get("id")
    if value in (None, "") and type(parameters := message.get("parameters")) is dict:
        value = parameters.get("id")
    return str(value) if type(value) in (str, int) and value != "" else None


def read_header(message: Mapping[str, Any], defaults: ContentTypes) -> RequestHeader:
    if type(message.get("id")) not in (str, int, type(None)):
        raise InvalidRequest("expected a string as the request's id")
    parameters = parameters_of(message)
    allowance = Allowance()
    inputs = dict[str, InputHeader]()
    if message.get("inputs") is None:
        raise InvalidRequest('expected a list "inputs" in the request')
    for entry in named_entries(message, "inputs"):
        name = entry["name"]
        try:
            if name in inputs:
                raise InvalidRequest("it is given twice")
            input_parameters = parameters_of(entry)
            content_type = (
                input_parameters.get("content_type")
                or parameters.get("content_type")
                or defaults.inputs.get(name, defaults.model)
            )
            dtype = dtype_of(entry.get("datatype"))
            shape = reserve(entry.get("shape"), dtype, allowance)
        except (FormatError, RequestError) as error:
            raise about_input(name, error) from None
        inputs[name] = InputHeader(name, dtype, shape, content_type, input_parameters)
    outputs = [(e["name"], parameters_of(e)) for e in named_entries(message, "outputs")]
    request_type = parameters.get("content_type") or defaults.model
    is_tabular = request_type in TABULAR or any(
        tensor.content_type in TABULAR for tensor in inputs.values()
    )
    return RequestHeader(
        list(inputs.values()),
        parameters,
        outputs,
        allowance.spent,
        request_type,
        is_tabular,
    )


def about_input(name: str, error: FormatError | RequestError) -> RequestError:
    """The error as a `RequestError` that names the input."""
    if isinstance(error, FormatError):
        kind = TooLarge if isinstance(error, LimitError) else InvalidRequest
        error = kind(str(error))
    return error.within(f"input {name!r:.100}")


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
    if "shared_memory_region" in parameters:
        raise InvalidRequest("shared_memory_region is not supported: send the tensors")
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
