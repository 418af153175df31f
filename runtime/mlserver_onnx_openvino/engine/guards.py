"""The checks around each OpenVINO run. `examine.hazards` derives them."""

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import InvalidRequest
from ..core.tensors import Array, Tensors

DIVISION_TRAP = "integer_division_trap"
# Python finds the extremes of this many values sooner than numpy sets out to.
_FEW = 256


@dataclass(frozen=True)
class IndexBound:
    """An input whose values index a table of known size."""

    input: str
    # One size, or one for each position of the input's last axis.
    sizes: tuple[int, ...]


@dataclass
class Guards:
    index_bounds: list[IndexBound] = field(default_factory=list)
    # The largest magnitude that OpenVINO handles exactly, for each integer input.
    exact_up_to: dict[str, int] = field(default_factory=dict)
    float_inputs: list[str] = field(default_factory=list)
    resizable_inputs: list[str] = field(default_factory=list)
    # Boolean outputs added to the graph, and what it means when one is not all true.
    watches: dict[str, str] = field(default_factory=dict)
    # Inputs that give sizes, axes and the like: each value makes another computation.
    steering_inputs: list[str] = field(default_factory=list)
    # The graph has operators that OpenVINO gets wrong at some sizes only.
    size_sensitive: bool = False

    def refuse_invalid(self, inputs: Tensors, model: str) -> None:
        """OpenVINO reads zeros for an index out of range, or writes out of bounds."""
        for bound in self.index_bounds:
            indices = inputs[bound.input]
            if not indices.size:
                continue
            for column, size in enumerate(bound.sizes):
                low, high = _extremes(indices.ravel()[column :: len(bound.sizes)])
                if low < -size or high >= size:
                    raise InvalidRequest(
                        f"input {bound.input!r} of model {model!r}: expected indices "
                        f"from {-size} to {size - 1}",
                        f"got {high if high >= size else low}",
                    )

    def objection(self, inputs: Tensors) -> str | None:
        """Why OpenVINO's answer to these inputs could not be trusted."""
        for name, limit in self.exact_up_to.items():
            low, high = _extremes(inputs[name].ravel())
            if high > limit or low < -limit:
                return f"input {name!r} holds integers beyond ±{limit}, which it alters"
        for name in self.float_inputs:
            if b"\0" in np.isfinite(inputs[name]).tobytes():
                return f"input {name!r} holds NaN or infinity, which it may drop"
        return None

    def has_empty_input(self, inputs: Tensors) -> bool:
        return any(not inputs[name].size for name in self.resizable_inputs)

    def take_alarm(self, outputs: Tensors) -> str | None:
        """Remove the watches from `outputs`, and say what the first to trip means."""
        tripped = [
            why for name, why in self.watches.items() if not outputs.pop(name).all()
        ]
        return tripped[0] if tripped else None

    def situation(self, inputs: Tensors) -> Hashable | None:
        """What one comparison of the providers vouches for. None: any request."""
        if not (self.steering_inputs or self.size_sensitive):
            return None
        digest = hashlib.blake2b(digest_size=16)
        for name in self.steering_inputs:
            digest.update(inputs[name].tobytes())
        # Whether a size or an axis is valid depends on all dimensions, the first too.
        first = 0 if self.steering_inputs else 1
        return digest.digest(), *(inputs[name].shape[first:] for name in sorted(inputs))


def _extremes(flat: Array) -> tuple[int, int]:
    if flat.size > _FEW:
        return int(flat.min()), int(flat.max())
    values = flat.tolist() or [0]
    return min(values), max(values)


def has_nan(outputs: Tensors) -> bool:
    """The providers part ways once a NaN or an infinity arises inside a graph."""
    return any(
        array.dtype.kind == "f"
        and array.size
        and math.isnan(np.maximum.reduce(array, None))
        for array in outputs.values()
    )
