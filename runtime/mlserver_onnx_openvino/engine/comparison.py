"""Compares two sets of outputs within a tolerance."""

import math
from dataclasses import dataclass

import numpy as np

from ..core.tensors import Array, Tensors

# Added to the denominator of a relative error, so that noise around zero passes.
_FLOOR = 0.01


@dataclass(frozen=True)
class Tolerance:
    # The difference allowed in a float, relative to it and to its tensor's magnitude.
    relative: float = 1e-3
    # Whether to judge a tensor by the norm of its error, and not value by value.
    # Quantised networks round at every layer, so single values can differ widely.
    overall: bool = False
    # These outputs come from random operators, so their values cannot be compared.
    random_outputs: frozenset[str] = frozenset()
    # These outputs depend on which value is the largest, which a near tie can flip.
    ranked_outputs: frozenset[str] = frozenset()

    def differences(self, expected: Tensors, got: Tensors) -> Tensors:
        """Returns each output's relative difference, by value or as a whole."""
        has_floats = any(array.dtype.kind == "f" for array in expected.values())
        differences = {}
        for name, reference in expected.items():
            actual = got[name]
            kind = reference.dtype.kind
            difference: Array | float
            if actual.shape != reference.shape or actual.dtype != reference.dtype:
                difference = math.inf
            elif name in self.random_outputs or not reference.size:
                difference = 0.0
            elif kind == "f" or (self.overall and reference.dtype.itemsize == 1):
                difference = self._between_numbers(reference, actual)
            elif self.overall:
                # Labels flip on near ties, so ignore them if there are scores too.
                difference = 0.0 if has_floats else float(np.mean(reference != actual))
            else:
                difference = np.where(reference == actual, 0.0, math.inf)
            differences[name] = np.asarray(difference)
        return differences

    def difference(self, expected: Tensors, got: Tensors) -> tuple[float, str]:
        """Returns the worst relative difference, and the output that has it."""
        differences = self.differences(expected, got).items()
        return max(((float(d.max()), name) for name, d in differences), default=(0, ""))

    def disagreement(self, expected: Tensors, got: Tensors) -> str | None:
        difference, name = self.difference(expected, got)
        if difference <= self.relative:
            return None
        reference = expected[name]
        actual = got[name]
        if reference.shape != actual.shape:
            shapes = f"{list(actual.shape)}, not {list(reference.shape)}"
            return f"output {name!r} has shape {shapes}"
        amount = f" by {difference:.2%}" if math.isfinite(difference) else ""
        return f"output {name!r} differs{amount}"

    def _between_numbers(self, expected: Array, got: Array) -> Array | float:
        reference = expected.astype(float)
        actual = got.astype(float)
        is_finite = np.isfinite(reference) & np.isfinite(actual)
        is_same = (reference == actual) | (np.isnan(reference) & np.isnan(actual))
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.where(is_finite, np.abs(actual - reference), math.inf)
            error = np.where(is_same, 0, error)
            size = np.where(is_finite, np.abs(reference), 0)
            if self.overall:
                return float(np.linalg.norm(error) / (np.linalg.norm(size) + 1e-6))
            # The median is used so that one mask value of -1e38 cannot widen the
            # tolerance.
            typical = np.median(size[size > 0]) if size.any() else 0.0
            return np.asarray(error / (size + typical + _FLOOR))
