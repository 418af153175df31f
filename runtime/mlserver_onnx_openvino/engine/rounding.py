"""Tells a fault of a provider from a difference that rounding alone explains.

Two right providers round differently. That flips a near tie, and ruins a result in
which large terms cancel. Changing the last bits of the inputs does the same to the same
values.
"""

from collections.abc import Collection, Iterator

import numpy as np

from ..core.tensors import Array, Tensors
from .comparison import Tolerance
from .sessions import Run, RunFailure

# How far the inputs are moved, in units of the last place. Deep graphs need the last.
_NUDGES = (8, 32, 128)
_HASH_FACTORS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)


def is_due_to_rounding(
    tolerance: Tolerance,
    run: Run,
    inputs: Tensors,
    floats: Collection[str],
    outputs: tuple[Tensors, Tensors],
) -> bool:
    """Returns whether each differing value moves as much when the inputs barely do.

    `outputs` has the outputs of `run`, and then the other provider's. Only the inputs
    named in `floats` are moved.
    """
    expected, got = outputs
    # Nothing is left of a difference once the reference has moved by a quarter of it.
    left = {
        name: np.where(difference > tolerance.relative, difference / 4, 0)
        for name, difference in tolerance.differences(expected, got).items()
    }
    if not floats:
        return False
    for nudged in _nudged(inputs, floats):
        try:
            moved = tolerance.differences(expected, run(nudged))
        except RunFailure:
            continue
        left = {name: np.where(moved[name] >= d, 0, d) for name, d in left.items()}
        if not any(difference.any() for difference in left.values()):
            return True
    return False


def _nudged(inputs: Tensors, floats: Collection[str]) -> Iterator[Tensors]:
    for places, factor in zip(_NUDGES, _HASH_FACTORS, strict=True):
        # An exact tie breaks one way in one direction, and the other way in the other.
        for step in (places, -places):
            yield inputs | {name: _nudge(inputs[name], step, factor) for name in floats}


def _nudge(array: Array, places: int, factor: int) -> Array:
    """Equal values stay equal, so ordering those wrongly is never excused."""
    wide = np.atleast_1d(array).astype(np.float64)
    bits = wide.view(np.uint64)
    hashed = (bits ^ (bits >> np.uint64(32))) * np.uint64(factor)
    noise = hashed / 2.0**63 - 1
    if array.dtype == np.float16:
        places //= _NUDGES[-1] // 8  # Its last place is already a thousandth.
    with np.errstate(over="ignore"):
        moved = wide * (1 + noise * places * float(np.finfo(array.dtype).eps))
        return np.asarray(moved.astype(array.dtype).reshape(array.shape))
