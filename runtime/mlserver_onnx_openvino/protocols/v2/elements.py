"""Converts Python values to a flat array, refusing any that the cast would alter."""

import contextvars
import math
from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np

from np_gzip_core.tensors import datatype_name

from ...core.errors import InvalidRequest
from ...core.tensors import Array

_EXACT_IN_A_DOUBLE = 2**53
# numpy keeps its error state in a context variable. Running in a copy of this context
# costs a tenth of entering `np.errstate`.
_RAISE_ON_OVERFLOW = contextvars.Context()
_RAISE_ON_OVERFLOW.run(np.seterr, over="raise")


def flatten(data: list[Any]) -> tuple[list[Any], list[int]]:
    """The leaves of evenly nested lists, and the shape of the nesting."""
    shape = [len(data)]
    while data and type(data[0]) is list:
        width = len(data[0])
        if any(type(row) is not list or len(row) != width for row in data):
            raise InvalidRequest("expected nested data whose lists are of one length")
        shape.append(width)
        data = [item for row in data for item in row]
    return data, shape


def check_nesting(nesting: Sequence[int], shape: Sequence[int]) -> None:
    """Data may be nested by the first dimensions of its shape, and flat from there."""
    *outer, inner = nesting
    depth = len(outer)
    if depth and 0 in nesting and list(nesting) == list(shape[: depth + 1]):
        return
    if not depth and inner != math.prod(shape):
        raise InvalidRequest(
            f"expected {math.prod(shape)} values for shape {list(shape)}, got {inner}"
        )
    if depth and (
        depth >= len(shape) or [*shape[:depth], math.prod(shape[depth:])] != nesting
    ):
        raise InvalidRequest(
            f"expected data nested as {list(shape)}, got {nesting!r:.80}"
        )


def to_array(values: list[Any], dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject:
        _require(values, {str, bytes}, dtype)
        try:
            encoded = [v.encode() if type(v) is str else v for v in values]
        except UnicodeEncodeError:
            raise InvalidRequest("expected valid Unicode text") from None
        return np.fromiter(encoded, object, len(values))
    if dtype.kind == "b":
        _require(values, {bool}, dtype)
        return np.array(values, dtype)
    _require(values, {int, float}, dtype)
    try:
        if dtype.kind == "f":
            return narrow(np.array(values, np.float64), dtype)
        return narrow(
            np.array([_whole(value, dtype) for value in values], object), dtype
        )
    except OverflowError:
        raise _out_of_range(dtype, "a number beyond any datatype") from None


def narrow(wide: Array, dtype: np.dtype[Any]) -> Array:
    """Casts numbers to a smaller type of their kind, or refuses them if it cannot hold
    them.
    """
    if wide.dtype == dtype:
        return wide
    if dtype.kind == "f":
        try:
            return _RAISE_ON_OVERFLOW.copy().run(wide.astype, dtype)
        except FloatingPointError:
            raise _out_of_range(dtype, np.abs(wide[np.isfinite(wide)]).max()) from None
    if wide.size:
        bounds = np.iinfo(dtype)
        for extreme in (int(wide.min()), int(wide.max())):
            if not bounds.min <= extreme <= bounds.max:
                raise _out_of_range(dtype, extreme)
    return wide.astype(dtype)


def _whole(value: float, dtype: np.dtype[Any]) -> int:
    if type(value) is int or (abs(value) < _EXACT_IN_A_DOUBLE and value == int(value)):
        return int(value)
    raise InvalidRequest(
        f"expected whole numbers for {datatype_name(dtype)}", f"got {value}"
    )


def _require(values: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> None:
    if not kinds.issuperset(map(type, values)):
        wrong = next(value for value in values if type(value) not in kinds)
        expected = {"O": "strings", "b": "true or false"}.get(dtype.kind, "numbers")
        shown = {NoneType: "null", list: "a list"}.get(type(wrong)) or f"{wrong!r:.40}"
        raise InvalidRequest(
            f"expected {expected} for {datatype_name(dtype)}", f"got {shown}"
        )


def _out_of_range(dtype: np.dtype[Any], value: object) -> InvalidRequest:
    return InvalidRequest(
        f"expected values within the range of {datatype_name(dtype)}",
        f"got {value!s:.40}",
    )
