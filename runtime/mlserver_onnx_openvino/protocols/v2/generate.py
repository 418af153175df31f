"""Triton's `generate`: one flat JSON object each way."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from ...config.model_info import ModelInfo
from ...core.errors import InvalidRequest, RequestError
from ...core.tensors import Signature, TensorSpec
from ..json_body import dumps
from .elements import flatten
from .request import PLAIN, parameters_of
from .response import V2Response
from .rest import json_data


def is_v2(message: dict[str, Any], signature: Signature) -> bool:
    """Tells a V2 request from a flat one, as MLServer takes both on these paths.

    A model may have an input that is named "inputs".
    """
    entries = message.get("inputs")
    if type(entries) is not list:
        return False
    return "inputs" not in signature.input_names or any(
        type(e) is dict for e in entries[:1]
    )


def merge(flat: dict[str, Any]) -> dict[str, Any]:
    """The object's own members together with those of its `parameters`."""
    nested = parameters_of(flat)
    members = {key: value for key, value in flat.items() if key != "parameters"}
    for key in nested:
        if key in members and key != "id":
            raise InvalidRequest(
                f"{key!r:.100} is given twice: by itself and in parameters"
            )
    return {**nested, **members}


def to_v2(members: dict[str, Any], signature: Signature) -> dict[str, Any]:
    parameters = dict(members)
    inputs = []
    for spec in signature.all_inputs:
        if spec.name in parameters:
            try:
                inputs.append(_entry(spec, parameters.pop(spec.name)))
            except RequestError as error:
                raise error.within(f"input {spec.name!r}") from None
    return {"inputs": inputs, "parameters": parameters}


def _entry(spec: TensorSpec, value: Any) -> dict[str, Any]:
    values, shape = flatten(value if type(value) is list else [value])
    if len(shape) == 1 and spec.shape is not None:
        shape = _fit(len(values), spec.shape)
    return {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": shape,
        "data": values,
        # The values are plain, whatever content type the model's settings name.
        "parameters": {"content_type": PLAIN},
    }


def _fit(count: int, declared: Sequence[int]) -> list[int]:
    """Returns a shape for flat values.

    The last free dimension takes the rest, and others are 1.
    """
    shape = [abs(size) for size in declared]
    free = [axis for axis, size in enumerate(declared) if size == -1]
    fixed = math.prod(shape)
    if free and fixed:
        shape[free[-1]] = count // fixed
    if math.prod(shape) != count:
        raise InvalidRequest(f"{count} values do not fill shape {list(declared)}")
    return shape


def keeps_lists(members: Mapping[str, Any], info: ModelInfo) -> bool:
    """Returns whether a task's reply has lists even for single values.

    Triton leaves out the list around a single value. For our tasks, we do so only where
    no other data could have given several values.
    """
    task = info.task
    if task is None or task.parameters is None:
        return False
    names = (spec.name for spec in info.signature.all_inputs)
    return task.has_variable_results or any(type(members.get(n)) is list for n in names)


def write_response(response: V2Response, keeps_lists: bool) -> bytes:
    message = response.header()
    for output in response.outputs:
        if output.name in message:
            raise InvalidRequest(
                f"output {output.name!r} has no place in a flat reply: use /infer"
            )
        output.content_type = None
        data = json_data(output)
        if output.array.size == 1 and not keeps_lists:
            data = orjson.Fragment(dumps(data)[1:-1])
        message[output.name] = data
    return dumps(message)
