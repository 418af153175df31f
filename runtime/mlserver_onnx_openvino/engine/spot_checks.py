"""Runs some real requests on both providers, where generated ones cannot stand in."""

import contextlib
import enum
import threading
from collections.abc import Hashable

import cachetools
import numpy as np

from ..core.tensors import Tensors
from .plan import ExecutionPlan
from .rounding import is_due_to_rounding
from .sessions import Run, RunFailure

# The key of a comparison that vouches for no other request.
ONE_OFF = ()
_MAX_VERIFIED_KEYS = 4096
# If the model accepted no generated request, this many real ones are compared instead.
_FIRST_REQUESTS = 8
# Near ties are rare, so they change no more than this share of a ranked output.
_SHARE_OF_NEAR_TIES = 0.02


class Verdict(enum.Enum):
    AGREES = enum.auto()
    # A few ranks differ, and it cannot be shown why. The next request may tell.
    UNCLEAR = enum.auto()
    DISAGREES = enum.auto()


class SpotChecks:
    """Knows which of a model's requests need a comparison. Any thread may use it."""

    def __init__(self, plan: ExecutionPlan, verify: bool) -> None:
        self._guards = plan.guards
        self._tolerance = plan.tolerance
        self._signature = plan.signature
        guards = plan.guards
        # Whether the comparison at load covers no request's shapes and sizes.
        self._keys_all = guards.screened or (
            verify and bool(guards.control_inputs or guards.size_sensitive)
        )
        self._may_be_unusual = bool(
            guards.least_shapes or plan.signature.shared_dimensions
        )
        self._floats = plan.guards.data_floats
        self._lock = threading.Lock()
        self._verified = cachetools.FIFOCache[Hashable, None](_MAX_VERIFIED_KEYS)
        self._comparisons_left = _FIRST_REQUESTS if verify and not plan.compared else 0

    def due(self, inputs: Tensors) -> Hashable | None:
        """Returns the key to pass to `judge`, or None if the request needs no
        comparison.
        """
        if self._keys_all or (self._may_be_unusual and self._is_unusual(inputs)):
            key = self._guards.cache_key(inputs)
            return (
                key if self._comparisons_left > 0 or key not in self._verified else None
            )
        return ONE_OFF if self._comparisons_left > 0 else None

    def _is_unusual(self, inputs: Tensors) -> bool:
        unequal = self._signature.unequal_dimensions(inputs, "")
        return bool(unequal) or self._guards.is_below_least(inputs)

    def judge(
        self,
        key: Hashable,
        inputs: Tensors,
        outputs: tuple[Tensors, Tensors],
        providers: tuple[Run, Run],
    ) -> tuple[Verdict, str]:
        """The pairs have the CPU provider first. The text describes any difference."""
        cpu, openvino = providers
        verdict, difference = self._compare(inputs, outputs, cpu)
        if verdict is Verdict.AGREES and key != ONE_OFF:
            # A blank image comes out right at any size, so it proves nothing.
            varied = self._with_random_values(inputs)
            # The model may not take just any values.
            with contextlib.suppress(RunFailure):
                answers = (cpu(varied), openvino(varied))
                verdict, difference = self._compare(varied, answers, cpu)
        if verdict is Verdict.AGREES:
            with self._lock:
                self._comparisons_left -= 1
                self._verified[key] = None
        return verdict, difference

    def _compare(
        self, inputs: Tensors, outputs: tuple[Tensors, Tensors], cpu: Run
    ) -> tuple[Verdict, str]:
        tolerance = self._tolerance
        difference = tolerance.disagreement(*outputs)
        if not difference or is_due_to_rounding(
            tolerance, cpu, inputs, self._floats, outputs
        ):
            return Verdict.AGREES, ""
        for name, differences in tolerance.differences(*outputs).items():
            allowed = 0.0
            if name in tolerance.ranked_outputs and differences.ndim > 0:
                allowed = max(1, differences.size * _SHARE_OF_NEAR_TIES)
            if np.count_nonzero(differences > tolerance.relative) > allowed:
                return Verdict.DISAGREES, difference
        return Verdict.UNCLEAR, difference

    def _with_random_values(self, inputs: Tensors) -> Tensors:
        random = np.random.default_rng(0)
        varied = dict(inputs)
        for name, array in inputs.items():
            if name in self._floats:
                varied[name] = random.uniform(0.1, 1, array.shape).astype(array.dtype)
            elif array.dtype == np.uint8 and name not in self._guards.control_inputs:
                varied[name] = random.integers(256, size=array.shape, dtype=np.uint8)
        return varied
