"""V2 over HTTP: JSON, and Triton's binary tensors behind it."""

import math
from typing import Any

from ...core.errors import InvalidRequest
from ...core.tensors import Signature, listed
from ..json_body import dumps
from .json_numbers import write_numbers
from .request import NP_GZIP, named_entries, parameters_of
from .response import Output, V2Response

HEADER_LENGTH = "Inference-Header-Content-Length"


def split_body(body: bytes, json_length: int) -> tuple[bytes, memoryview]:
    """The JSON of a body, and the bytes that follow it."""
    if json_length > len(body):
        raise InvalidRequest(
            f"{HEADER_LENGTH} is {json_length}, but the body has {len(body)} bytes"
        )
    return body[:json_length], memoryview(body)[json_length:]


def attach_binary(message: dict[str, Any], binary: memoryview) -> None:
    """Give each input with a `binary_data_size` its share of the bytes."""
    end = 0
    for entry in named_entries(message, "inputs"):
        size = parameters_of(entry).get("binary_data_size")
        if size is None:
            continue
        place = f"input {entry['name']!r:.100}"
        if type(size) is not int or size < 0:
            raise InvalidRequest(
                f"{place}: expected a number as binary_data_size, got {size!r:.40}"
            )
        if entry.get("data") is not None:
            raise InvalidRequest(
                f"{place}: expected data or a binary_data_size, got both"
            )
        start = end
        end = end + size
        if end > len(binary):
            raise InvalidRequest(
                f"{place}: expected {size} bytes after the JSON (see {HEADER_LENGTH}), "
                f"got {len(binary) - start}"
            )
        entry["data"] = binary[start:end]
    if end < len(binary):
        raise InvalidRequest(
            f"expected {end} bytes of tensors after the JSON, got {len(binary)}"
        )


def bare_tensor(
    body: bytes, signature: Signature, is_batched: bool = False
) -> dict[str, Any]:
    """Returns the V2 request that a body without any JSON stands for."""
    if len(signature.inputs) != 1:
        names = listed(spec.name for spec in signature.inputs)
        raise InvalidRequest(
            f"a body without JSON is one input, but the model takes {names}"
        )
    (spec,) = signature.inputs
    declared = [-1] if spec.shape is None else list(spec.shape)
    if is_batched and declared.count(-1) > 1:
        declared[0] = 1
    data: Any = [body]
    free = 1
    if spec.datatype != "BYTES":
        if declared.count(-1) > 1:
            raise InvalidRequest(
                f"input {spec.name!r}: a body without JSON cannot give "
                f"the shape of {declared}"
            )
        row = abs(math.prod(declared)) * spec.dtype.itemsize
        data = memoryview(body)
        free = max(1, len(body) // max(row, 1))
    shape = [free if size == -1 else size for size in declared]
    entry = {"name": spec.name, "datatype": spec.datatype, "shape": shape, "data": data}
    return {"inputs": [entry], "parameters": {"binary_data_output": True}}


def write_response(response: V2Response) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    message = response.header()
    binaries = []
    entries: list[dict[str, Any]] = []
    message["outputs"] = entries
    for output in response.outputs:
        entry = output.header()
        entries.append(entry)
        if output.binary:
            binaries.append(output.as_bytes())
            entry.setdefault("parameters", {})["binary_data_size"] = len(binaries[-1])
        else:
            entry["data"] = json_data(output)
    head = dumps(message)
    return (b"".join([head, *binaries]), len(head)) if binaries else (head, None)


def json_data(output: Output) -> Any:
    if output.content_type == NP_GZIP:
        return output.as_chunks()
    if not output.array.dtype.hasobject:
        return write_numbers(output.array)
    try:
        return [element.decode() for element in output.array.flat]
    except UnicodeDecodeError:
        raise InvalidRequest(
            f"output {output.name!r} is not UTF-8, so JSON cannot carry it: ask for it "
            "with binary_data, or with content_type base64"
        ) from None
