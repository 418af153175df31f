"""The checks before and after each OpenVINO run. `verification.guards` sets them."""

import hashlib
import math
import operator
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import InvalidRequest
from ..core.tensors import Array, Tensors

# Up to here, the product of three of a request's floats is still finite.
MAX_FLOAT_INPUT = 1e12
# Up to this many values, Python's min and max are faster than a call into numpy.
_SMALL_ARRAY = 256
_FLOAT32 = np.dtype(np.float32)
# A trap looks its number up in a table of one, and this is how that fails.
_TRAP = re.compile(r"idx=([0-9]+) must be within the inclusive range \[-1,0\]")


@dataclass(frozen=True)
class IndexBound:
    """An input whose values index a table of known size."""

    input: str
    # One size, or one for each position of the input's last axis.
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class LengthLimit:
    """Dimensions that count the entries of a table, such as one of positions."""

    # The input and the axis of each. A request fails if all of them are too long.
    places: tuple[tuple[str, int], ...]
    longest: int


@dataclass
class Guards:
    """What to check for one model. It is read-only, and shared by all instances."""

    index_bounds: list[IndexBound] = field(default_factory=list)
    length_limits: list[LengthLimit] = field(default_factory=list)
    # The largest magnitude that OpenVINO handles exactly, for each integer input.
    exact_up_to: dict[str, int] = field(default_factory=dict)
    # The magnitude that each float input must stay below. It may be infinity.
    float_limits: dict[str, float] = field(default_factory=dict)
    resizable_inputs: list[str] = field(default_factory=list)
    # Below these shapes, a request may be invalid or leave a tensor in the graph empty.
    # An input whose free dimensions can all be 1 has no entry.
    least_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    empties_below_least: bool = False
    # Boolean outputs added to the graph, and what it means when one is not all true.
    check_outputs: dict[str, str] = field(default_factory=dict)
    # Inputs that hold sizes, axes or counts, so that each value changes what is run.
    control_inputs: list[str] = field(default_factory=list)
    # The graph has operators that OpenVINO gets wrong at some sizes only.
    size_sensitive: bool = False
    # Some shapes or sizes break a precondition for which OpenVINO's graph has no trap.
    # The CPU provider's graph has one, so it must see each of them first.
    screened: bool = False
    # What it means when a trap fails, by the trap's number.
    traps: dict[int, str] = field(default_factory=dict)

    @property
    def data_floats(self) -> list[str]:
        """The float inputs that hold data, as against scales or thresholds."""
        return [name for name in self.float_limits if name not in self.control_inputs]

    def refuse_too_long(self, inputs: Tensors, model: str) -> None:
        for limit in self.length_limits:
            for name, axis in reversed(limit.places):
                if inputs[name].shape[axis] <= limit.longest:
                    break
            else:
                raise InvalidRequest(
                    f"input {name!r} of model {model!r}: expected a length of at most "
                    f"{limit.longest} on axis {axis}, as the model has no more "
                    f"positions, got shape {list(inputs[name].shape)}"
                )

    def refuse_invalid(self, inputs: Tensors, model: str) -> None:
        """OpenVINO reads zeros for an index out of range, or writes out of bounds."""
        for bound in self.index_bounds:
            indices = inputs[bound.input].ravel()
            columns = len(bound.sizes)
            if not indices.size:
                continue
            for column, size in enumerate(bound.sizes):
                part = indices if columns == 1 else indices[column::columns]
                low, high = _extremes(part)
                if low < -size or high >= size:
                    raise InvalidRequest(
                        f"input {bound.input!r} of model {model!r}: expected indices "
                        f"from {-size} to {size - 1}",
                        f"got {high if high >= size else low}",
                    )

    def fallback_reason(self, inputs: Tensors) -> str | None:
        """Returns why OpenVINO's answer to these inputs could not be trusted."""
        for name, limit in self.exact_up_to.items():
            low, high = _extremes(inputs[name].ravel())
            if high > limit or low < -limit:
                return f"input {name!r} holds integers beyond ±{limit}, which it alters"
        for name, largest in self.float_limits.items():
            if not _is_below(inputs[name], largest):
                if np.isfinite(inputs[name]).all():
                    return f"input {name!r} holds floats beyond ±{largest:g}"
                return f"input {name!r} holds NaN or infinity, which it may drop"
        if self.empties_below_least and self.is_below_least(inputs):
            return "an input is so small that a tensor in the graph may be empty"
        return None

    def is_below_least(self, inputs: Tensors) -> bool:
        for name, shape in self.least_shapes.items():
            if any(map(operator.lt, inputs[name].shape, shape)):
                return True
        return False

    def has_empty_input(self, inputs: Tensors) -> bool:
        for name in self.resizable_inputs:  # noqa: SIM110 (a generator is slower)
            if not inputs[name].size:
                return True
        return False

    def pop_failed_check(self, outputs: Tensors) -> str | None:
        """Remove the added checks from `outputs`. Returns any reason for distrust."""
        failed = [
            why
            for name, why in self.check_outputs.items()
            if not outputs.pop(name).all()
        ]
        if failed:
            return failed[0]
        # OpenVINO gives these for some finite results, and mixes them up.
        for name, array in outputs.items():
            if array.dtype.kind == "f" and not _is_below(array, math.inf):
                return f"it gave NaN or infinity in output {name!r}"
        return None

    def failed_trap(self, error: str) -> str | None:
        """Returns what a provider's error means, if a trap raised it."""
        match = _TRAP.search(error)
        return self.traps.get(int(match[1])) if match else None

    def cache_key(self, inputs: Tensors) -> Hashable:
        """Requests with the same key need only one comparison of the two providers."""
        digest = hashlib.blake2b(digest_size=16)
        for name in self.control_inputs:
            digest.update(inputs[name].tobytes())
        return digest.digest(), *(inputs[name].shape for name in sorted(inputs))


def _extremes(flat: Array) -> tuple[int, int]:
    if flat.size > _SMALL_ARRAY:
        return int(flat.min()), int(flat.max())
    values = flat.tolist() or [0]
    return min(values), max(values)


def _is_below(array: Array, limit: float) -> bool:
    """Returns whether every magnitude is below the limit, which no NaN is."""
    # The sum of squares is far quicker to get than the maximum, and is rarely too
    # large.
    if array.dtype is _FLOAT32 and float(np.vdot(array, array)) < limit * limit:
        return True
    return float(np.abs(array).max(initial=0)) < limit
