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
        if self.shape is None or fits(self._sizes, array.shape):
            return None
        return f"expected shape {list(self.shape)}, got {list(array.shape)}"

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.shape or ())


@lru_cache(256)
def fits(declared: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(shape) == len(declared) and all(
        declared_size in (size, -1)
        for declared_size, size in zip(declared, shape, strict=True)
    )


@dataclass(frozen=True)
class Signature:
    # Every request must have these.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: tuple[TensorSpec, ...] = ()
    # This is false for a graph's own signature. Exporters give one name to dimensions
    # that may differ, so only running the graph shows whether they must be equal.
    enforces_dimension_names: bool = True

    @cached_property
    def all_inputs(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.optional_inputs

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.inputs)

    @cached_property
    def shared_dimensions(self) -> dict[str, list[tuple[str, int]]]:
        """For each name that several dimensions share, each one's input and axis."""
        uses_by_name: dict[str, list[tuple[str, int]]] = {}
        for spec in self.inputs:
            for axis, name in enumerate(spec.dimension_names):
                if name:
                    uses_by_name.setdefault(name, []).append((spec.name, axis))
        return {name: uses for name, uses in uses_by_name.items() if len(uses) > 1}

    def check(self, inputs: Mapping[str, Array], model: str) -> None:
        """Refuse inputs that differ from the signature in any way.

        OpenVINO checks little itself: it truncates a vector given for a scalar.
        """
        specs = self.inputs
        if inputs.keys() != self.input_names:
            specs = self._with_optional(inputs, model)
        for spec in specs:
            if mismatch := spec.mismatch(inputs[spec.name]):
                raise InvalidRequest(
                    f"input {spec.name!r} of model {model!r}: {mismatch}"
                )
        if self.enforces_dimension_names and (
            unequal := self.unequal_dimensions(inputs, model)
        ):
            raise InvalidRequest(unequal)

    def _with_optional(
        self, inputs: Mapping[str, Array], model: str
    ) -> tuple[TensorSpec, ...]:
        sent = tuple(spec for spec in self.optional_inputs if spec.name in inputs)
        if inputs.keys() == self.input_names.union(spec.name for spec in sent):
            return self.inputs + sent
        expected = listed(spec.name for spec in self.inputs)
        if self.optional_inputs:
            optional = listed(spec.name for spec in self.optional_inputs)
            expected += f" and optionally {optional}"
        raise InvalidRequest(
            f"model {model!r}: expected inputs {expected}, got {listed(inputs)}"
        )

    def unequal_dimensions(self, inputs: Mapping[str, Array], model: str) -> str | None:
        """Describes the first two dimensions of one name that differ in size."""
        for dimension, uses in self.shared_dimensions.items():
            first, first_axis = uses[0]
            size = inputs[first].shape[first_axis]
            for name, axis in uses:
                if inputs[name].shape[axis] != size:
                    return (
                        f"input {name!r} of model {model!r}: expected dimension "
                        f"{dimension!r} (axis {axis}) to be {size} as in input "
                        f"{first!r}, got shape {list(inputs[name].shape)}"
                    )
        return None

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
    """Formats names for an error, and cuts the list short if it is very long."""
    text = repr(list(names))
    return text if len(text) <= 500 else f"{text[:500]}...]"


# The name of each class, in the order of an output's scores.
Labels = tuple[str, ...]
