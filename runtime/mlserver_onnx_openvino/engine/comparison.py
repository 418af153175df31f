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

    def difference(self, expected: Tensors, got: Tensors) -> tuple[float, str]:
        """The worst relative difference, and the output that has it."""
        has_floats = any(array.dtype.kind == "f" for array in expected.values())
        worst = (0.0, "")
        for name, wanted in expected.items():
            found = got[name]
            if found.shape != wanted.shape or found.dtype != wanted.dtype:
                return math.inf, name
            if name in self.random_outputs or not wanted.size:
                continue
            if wanted.dtype.kind == "f" or (
                self.overall and wanted.dtype.itemsize == 1
            ):
                difference = self._between_numbers(wanted, found)
            elif self.overall:
                # Labels flip on near ties, so ignore them if there are scores too.
                difference = 0.0 if has_floats else float(np.mean(wanted != found))
            else:
                difference = 0.0 if np.array_equal(wanted, found) else math.inf
            worst = max(worst, (difference, name))
        return worst

    def disagreement(self, expected: Tensors, got: Tensors) -> str | None:
        difference, name = self.difference(expected, got)
        if difference <= self.relative:
            return None
        wanted, found = expected[name], got[name]
        if wanted.shape != found.shape:
            shapes = f"{list(found.shape)}, not {list(wanted.shape)}"
            return f"output {name!r} has shape {shapes}"
        amount = f" by {difference:.2%}" if math.isfinite(difference) else ""
        return f"output {name!r} differs{amount}"

    def _between_numbers(self, expected: Array, got: Array) -> float:
        # A NaN or infinity in the reference means that the result is undefined there.
        defined = np.isfinite(expected)
        wanted, found = expected[defined].astype(float), got[defined].astype(float)
        if not np.isfinite(found).all():
            return math.inf
        if not wanted.size:
            return 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            error, size = np.abs(found - wanted), np.abs(wanted)
            if self.overall:
                return float(np.linalg.norm(error) / (np.linalg.norm(size) + 1e-6))
            # The median, so that one mask value of -1e38 cannot widen the tolerance.
            typical = np.median(size[size > 0]) if size.any() else 0.0
            return float(np.max(error / (size + typical + _FLOOR)))
