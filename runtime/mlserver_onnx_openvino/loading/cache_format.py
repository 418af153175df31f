"""Writes a `Verification` as JSON, and reads it back.

Unlike a pickle, this can only describe plain values and the classes listed here, so
whoever can change a cache entry still cannot run code through it.
"""

import dataclasses
import io
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pybase64

from ..backends.spec import TaskSpec, Verification
from ..core.tensors import Signature, TensorSpec
from ..engine.comparison import Tolerance
from ..engine.guards import Guards, IndexBound, LengthLimit
from ..engine.plan import ExecutionPlan, Sample
from ..generation.layout import (
    CacheLayout,
    CacheTensor,
    FeatureInput,
    GenerationPlan,
    Stage,
)

_DATACLASSES: dict[str, Callable[..., Any]] = {
    kind.__name__: kind
    for kind in (
        *(Verification, TaskSpec, ExecutionPlan, Sample, Signature, TensorSpec),
        *(Tolerance, Guards, IndexBound, LengthLimit),
        *(GenerationPlan, CacheLayout, CacheTensor, FeatureInput),
    )
}
# Each makes a value from what `_encode` wrote under that tag.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "bytes": pybase64.b64decode,
    "Stage": Stage,
    "dtype": np.dtype,
    "array": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "strings": lambda parts: np.array(parts[0], object).reshape(parts[1]),
}


def dumps(value: object) -> str:
    return json.dumps(_encode(value))


def loads(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> Any:
    """Whatever JSON has no type for becomes an object with one key, its tag."""
    tag = type(value).__name__
    if tag in _DATACLASSES:
        names = (field.name for field in dataclasses.fields(value))
        return {tag: [[name, _encode(getattr(value, name))] for name in names]}
    match value:
        case Stage():
            return {tag: value.value}
        case np.generic():
            return _encode(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_encode(item) for item in value]
        case tuple() | frozenset():
            return {tag: [_encode(item) for item in value]}
        case dict():
            return {tag: [[_encode(key), _encode(item)] for key, item in value.items()]}
        case bytes():
            return {tag: pybase64.b64encode_as_string(value)}
        case np.dtype():
            return {"dtype": value.str}
        case np.ndarray() if value.dtype.hasobject:
            return {"strings": [_encode(value.ravel().tolist()), list(value.shape)]}
        case np.ndarray():
            file = io.BytesIO()
            np.save(file, value, allow_pickle=False)
            return {"array": _encode(file.getvalue())}
    raise TypeError(f"the cache has no format for a {tag}")


def _decode(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag in _DATACLASSES:
        return _DATACLASSES[tag](**dict(content))
    return _DECODERS[tag](content)
