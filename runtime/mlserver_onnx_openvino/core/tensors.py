"""What tensors a model takes and gives, and the check of a request against that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from np_gzip_core.tensors import DTYPES, datatype_name

from .errors import InvalidRequest

Array = NDArray[Any]
Tensors = dict[str, Array]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, V2 datatype and shape.

    In `shape`, -1 is a free dimension; None in its place accepts any rank. Free
    dimensions with the same entry in `dimension_names` must be of one size.
    """

    name: str
    datatype: str
    shape: Sequence[int] | None
    dimension_names: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if self.datatype not in DTYPES:
            raise ValueError(
                f"tensor {self.name!r}: expected a datatype among "
                f"{', '.join(DTYPES)}, got {self.datatype!r}"
            )

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.datatype]

    def mismatch(self, array: Array) -> str | None:
        if array.dtype is not self.dtype and array.dtype != self.dtype:
            return (
                f"expected datatype {self.datatype}, got {datatype_name(array.dtype)}"
            )
        if self.shape is None or _fits(self._sizes, array.shape):
            return None
        return f"expected shape {list(self.shape)}, got {list(array.shape)}"

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.shape or ())


@lru_cache(256)
def _fits(declared: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (size, -1) for wanted, size in zip(declared, shape, strict=True)
    )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.inputs)

    @cached_property
    def _shared_dimensions(self) -> dict[str, list[tuple[str, int]]]:
        places: dict[str, list[tuple[str, int]]] = {}
        for spec in self.inputs:
            for axis, name in enumerate(spec.dimension_names):
                if name:
                    places.setdefault(name, []).append((spec.name, axis))
        return {name: found for name, found in places.items() if len(found) > 1}

    def check(self, inputs: Mapping[str, Array], model: str) -> None:
        """Refuse inputs that differ from the signature in any way.

        OpenVINO checks little itself: it truncates a vector given for a scalar, and
        ignores a value given for an initializer.
        """
        if inputs.keys() != self.input_names:
            raise InvalidRequest(
                f"model {model!r}: expected inputs "
                f"{listed(spec.name for spec in self.inputs)}, got {listed(inputs)}"
            )
        for spec in self.inputs:
            if mismatch := spec.mismatch(inputs[spec.name]):
                raise InvalidRequest(
                    f"input {spec.name!r} of model {model!r}: {mismatch}"
                )
        if self._shared_dimensions:
            self._check_shared_dimensions(inputs, model)

    def _check_shared_dimensions(self, inputs: Mapping[str, Array], model: str) -> None:
        for dimension, places in self._shared_dimensions.items():
            (first, first_axis), *others = places
            size = inputs[first].shape[first_axis]
            for name, axis in others:
                if inputs[name].shape[axis] != size:
                    raise InvalidRequest(
                        f"input {name!r} of model {model!r}: expected dimension "
                        f"{dimension!r} (axis {axis}) to be {size} as in input "
                        f"{first!r}, got shape {list(inputs[name].shape)}"
                    )

    def output_named(self, name: str, model: str) -> str:
        """Resolve an output name. As in mlserver-onnx, `predict` means the first."""
        for spec in self.outputs:
            if spec.name == name:
                return name
        if name == "predict":
            return self.outputs[0].name
        raise InvalidRequest(
            f"model {model!r}: expected outputs among "
            f"{listed(spec.name for spec in self.outputs)}, got {name!r:.100}"
        )


def listed(names: Iterable[str]) -> str:
    """Names for an error message: quoted, and cut short when there are very many."""
    text = repr(list(names))
    return text if len(text) <= 500 else f"{text[:500]}...]"
