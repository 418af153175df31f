"""Converts string tensors between V2, which has bytes, and ONNX Runtime, which has str.

Given bytes, ONNX Runtime would silently use their `repr` as the text.
"""

from collections.abc import Sequence

import numpy as np

from .errors import InvalidRequest
from .tensors import Array, Tensors


def to_text(tensors: Tensors, model: str) -> Tensors:
    converted = dict(tensors)
    for name, array in tensors.items():
        if array.dtype.hasobject:
            try:
                converted[name] = _like(array, [item.decode() for item in array.flat])
            except UnicodeDecodeError:
                raise InvalidRequest(
                    f"input {name!r} of model {model!r}: expected UTF-8 text"
                ) from None
    return converted


def to_bytes(tensors: Tensors) -> Tensors:
    return {
        name: _like(
            array, [i.encode() if isinstance(i, str) else i for i in array.flat]
        )
        if array.dtype.kind in "OSUT"
        else array
        for name, array in tensors.items()
    }


def _like(array: Array, items: list[object]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(array.shape)


def encoded(texts: Sequence[str | bytes]) -> Array:
    """Returns a BYTES tensor of rank 1."""
    items = (text.encode() if isinstance(text, str) else text for text in texts)
    return np.fromiter(items, object, len(texts))


def decoded(texts: Array | Sequence[str], name: str) -> Sequence[str]:
    """Decodes a BYTES tensor. The texts of a typed request are strings already."""
    if not isinstance(texts, np.ndarray):
        return texts
    try:
        return [text.decode() for text in texts]
    except UnicodeDecodeError:
        raise InvalidRequest(f"input {name!r}: expected UTF-8 text") from None


def partial_start(text: str, stop: str) -> int:
    """Where the text's end could be the start of `stop`, or else the text's length."""
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
