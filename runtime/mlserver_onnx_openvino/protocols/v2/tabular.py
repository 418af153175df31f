"""Fits what MLServer's NumPy and pandas codecs send to the inputs of a model.

Those codecs know nothing of the model, so they send 64-bit numbers, one tensor for each
column, and names of their own.
"""

import json
from collections.abc import Sequence

import numpy as np

from np_gzip_core.tensors import datatype_of

from ...core.errors import InvalidRequest, RequestError
from ...core.tensors import Array, Signature, Tensors, TensorSpec, listed
from .elements import narrow
from .request import PANDAS, TABULAR, RequestHeader, about_input


def fit_inputs(
    inputs: Tensors,
    header: RequestHeader,
    signature: Signature,
    columns: Sequence[str] | None,
) -> Tensors:
    """Converts the inputs.

    Whatever still does not fit is refused later, by the signature.
    """
    specs = {spec.name: spec for spec in signature.all_inputs}
    if len(signature.inputs) == 1 and specs.keys().isdisjoint(inputs):
        (only,) = signature.inputs
        if header.content_type == PANDAS:
            return {only.name: _matrix(inputs, only, columns)}
        if len(inputs) == 1:
            ((name, array),) = inputs.items()
            return {only.name: _fitted(name, array, only)}
    is_all = header.content_type in TABULAR
    lenient = {t.name for t in header.inputs if is_all or t.content_type in TABULAR}
    return inputs | {
        name: _fitted(name, inputs[name], specs[name])
        for name in lenient & specs.keys()
    }


def _matrix(frame: Tensors, spec: TensorSpec, columns: Sequence[str] | None) -> Array:
    if columns and set(columns) != frame.keys():
        missing, extra = (
            listed(name for name in a if name not in b)
            for a, b in ((columns, frame), (frame, columns))
        )
        raise InvalidRequest(
            f"expected the model's `columns`. Missing: {missing}. Unknown: {extra}"
        )
    if len(frame) == 1:
        ((name, array),) = frame.items()
        return _fitted(name, array, spec)
    parts: list[Array] = []
    for name in columns or _by_number(frame, spec):
        array = cast_to(name, frame[name], spec)
        if array.dtype != spec.dtype:
            raise InvalidRequest(
                f"column {name!r:.100}: expected {spec.datatype} for input "
                f"{spec.name!r}, got {datatype_of(array)}"
            )
        rows = len(parts[0]) if parts else array.size
        if array.shape not in ((rows,), (rows, 1)):
            raise InvalidRequest(
                f"column {name!r:.100}: expected shape [{rows}, 1], "
                f"got {list(array.shape)}"
            )
        parts.append(array.reshape(rows))
    if not parts:
        raise InvalidRequest(f"expected columns for input {spec.name!r}, got none")
    return np.stack(parts, axis=1)


def _by_number(frame: Tensors, spec: TensorSpec) -> list[str]:
    """Orders unnamed columns by their numbers.

    Names would say nothing about the order.
    """
    numbers = [str(number) for number in range(len(frame))]
    if frame.keys() != set(numbers):
        names = json.dumps(list(frame), ensure_ascii=False)
        raise InvalidRequest(
            f"the graph does not say in which order columns fill input {spec.name!r}. "
            f'Add "columns": {names} to the model\'s parameters.extra, in the order '
            "that it was trained on"
        )
    return numbers


def _fitted(name: str, array: Array, spec: TensorSpec) -> Array:
    # The codecs give a vector a second dimension.
    is_vector = len(spec.shape or ()) == 1 and array.shape[1:] == (1,)
    return cast_to(name, array[:, 0] if is_vector else array, spec)


def cast_to(name: str, array: Array, spec: TensorSpec) -> Array:
    """Casts any number to a float, but to an integer only an integer that fits."""
    kinds = {"f": "fiub", "i": "iu", "u": "iu"}.get(spec.dtype.kind, "")
    try:
        return narrow(array, spec.dtype) if array.dtype.kind in kinds else array
    except RequestError as error:
        raise about_input(name, error) from None
