"""The checks before and after each OpenVINO run. `verification.hazards` sets them."""

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import InvalidRequest
from ..core.tensors import Array, Tensors

DIVISION_TRAP = "integer_division_trap"
# Up to this many values, Python's min and max are faster than a call into numpy.
_SMALL_ARRAY = 256


@dataclass(frozen=True)
class IndexBound:
    """An input whose values index a table of known size."""

    input: str
    # One size, or one for each position of the input's last axis.
    sizes: tuple[int, ...]


@dataclass
class Guards:
    """What to check for one model. It is read-only, and shared by all instances."""

    index_bounds: list[IndexBound] = field(default_factory=list)
    # The largest magnitude that OpenVINO handles exactly, for each integer input.
    exact_up_to: dict[str, int] = field(default_factory=dict)
    float_inputs: list[str] = field(default_factory=list)
    resizable_inputs: list[str] = field(default_factory=list)
    # Boolean outputs added to the graph, and what it means when one is not all true.
    check_outputs: dict[str, str] = field(default_factory=dict)
    # Inputs that hold sizes, axes or counts, so that each value changes what is run.
    control_inputs: list[str] = field(default_factory=list)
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

    def fallback_reason(self, inputs: Tensors) -> str | None:
        """Why OpenVINO's answer to these inputs could not be trusted."""
        for name, limit in self.exact_up_to.items():
            low, high = _extremes(inputs[name].ravel())
            if high > limit or low < -limit:
                return f"input {name!r} holds integers beyond ±{limit}, which it alters"
        for name in self.float_inputs:
            if not _is_finite(inputs[name]):
                return f"input {name!r} holds NaN or infinity, which it may drop"
        return None

    def has_empty_input(self, inputs: Tensors) -> bool:
        return any(not inputs[name].size for name in self.resizable_inputs)

    def pop_failed_check(self, outputs: Tensors) -> str | None:
        """Remove the added checks from `outputs`, and describe the first to fail."""
        failed = [
            why
            for name, why in self.check_outputs.items()
            if not outputs.pop(name).all()
        ]
        return failed[0] if failed else None

    def cache_key(self, inputs: Tensors) -> Hashable | None:
        """Requests with the same key need only one comparison of the two providers.

        None means that the comparison at load covers every request.
        """
        if not (self.control_inputs or self.size_sensitive):
            return None
        digest = hashlib.blake2b(digest_size=16)
        for name in self.control_inputs:
            digest.update(inputs[name].tobytes())
        # Whether a size or an axis is valid depends on all dimensions, the first too.
        first = 0 if self.control_inputs else 1
        return digest.digest(), *(inputs[name].shape[first:] for name in sorted(inputs))


def _extremes(flat: Array) -> tuple[int, int]:
    if flat.size > _SMALL_ARRAY:
        return int(flat.min()), int(flat.max())
    values = flat.tolist() or [0]
    return min(values), max(values)


def _is_finite(array: Array) -> bool:
    # A sum of squares is finite only if every value is, and takes a third of the time.
    # It may overflow though, so if it is not finite, the exact test decides.
    is_large = array.size > _SMALL_ARRAY and array.dtype == np.float32
    if is_large and math.isfinite(np.vdot(array, array)):
        return True
    # A search of the bytes has far less overhead than `all`.
    return b"\0" not in np.isfinite(array).tobytes()


def has_nan(outputs: Tensors) -> bool:
    """Once a NaN or an infinity arises inside a graph, the providers can disagree."""
    return any(
        array.dtype.kind == "f"
        and array.size
        and math.isnan(np.maximum.reduce(array, None))
        for array in outputs.values()
    )
