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
    # Judge a tensor by the norm of its error instead of value by value. Quantised and
    # low-precision networks round at every layer, so single values can differ widely.
    overall: bool = False
    # Outputs of random operators: their values cannot be compared.
    random_outputs: frozenset[str] = frozenset()
    # Outputs that follow from a choice of the largest, which a near tie can flip.
    ranked_outputs: frozenset[str] = frozenset()

    def differences(self, expected: Tensors, got: Tensors) -> Tensors:
        """For each output, the relative difference of each value, or of the whole."""
        has_floats = any(array.dtype.kind == "f" for array in expected.values())
        differences = {}
        for name, wanted in expected.items():
            found = got[name]
            kind = wanted.dtype.kind
            difference: Array | float
            if found.shape != wanted.shape or found.dtype != wanted.dtype:
                difference = math.inf
            elif name in self.random_outputs or not wanted.size:
                difference = 0.0
            elif kind == "f" or (self.overall and wanted.dtype.itemsize == 1):
                difference = self._between_numbers(wanted, found)
            elif self.overall:
                # Labels flip on near ties, so ignore them if there are scores too.
                difference = 0.0 if has_floats else float(np.mean(wanted != found))
            else:
                difference = np.where(wanted == found, 0.0, math.inf)
            differences[name] = np.asarray(difference)
        return differences

    def difference(self, expected: Tensors, got: Tensors) -> tuple[float, str]:
        """The worst relative difference, and the output that has it."""
        differences = self.differences(expected, got).items()
        return max(((float(d.max()), name) for name, d in differences), default=(0, ""))

    def disagreement(self, expected: Tensors, got: Tensors) -> str | None:
        difference, name = self.difference(expected, got)
        if difference <= self.relative:
            return None
        wanted = expected[name]
        found = got[name]
        if wanted.shape != found.shape:
            shapes = f"{list(found.shape)}, not {list(wanted.shape)}"
            return f"output {name!r} has shape {shapes}"
        amount = f" by {difference:.2%}" if math.isfinite(difference) else ""
        return f"output {name!r} differs{amount}"

    def _between_numbers(self, expected: Array, got: Array) -> Array | float:
        wanted = expected.astype(float)
        found = got.astype(float)
        is_finite = np.isfinite(wanted) & np.isfinite(found)
        is_same = (wanted == found) | (np.isnan(wanted) & np.isnan(found))
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.where(is_finite, np.abs(found - wanted), math.inf)
            error = np.where(is_same, 0, error)
            size = np.where(is_finite, np.abs(wanted), 0)
            if self.overall:
                return float(np.linalg.norm(error) / (np.linalg.norm(size) + 1e-6))
            # The median, so that one mask value of -1e38 cannot widen the tolerance.
            typical = np.median(size[size > 0]) if size.any() else 0.0
            return np.asarray(error / (size + typical + _FLOOR))
