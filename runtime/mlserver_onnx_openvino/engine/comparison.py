"""Whether two sets of outputs are the same answer."""

import math
from dataclasses import dataclass

import numpy as np

from ..core.tensors import Array, Tensors

# Even an output that is all noise around zero may differ by this much of the tolerance.
_FLOOR = 0.01


@dataclass(frozen=True)
class Tolerance:
    # The difference allowed in a float, relative to it and to its tensor's magnitude.
    relative: float = 1e-3
    # Quantised and low-precision networks round differently at every layer. Single
    # values then stray far, so only a tensor's overall error means anything.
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
                # Labels flip on near ties. The scores beside them are better evidence.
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
        # Where the reference has no number, the inputs left the operator's domain.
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
            # The median, because one masking value of -1e38 must not excuse the rest.
            typical = np.median(size[size > 0]) if size.any() else 0.0
            return float(np.max(error / (size + typical + _FLOOR)))
