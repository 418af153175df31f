"""Measures of how far two answers to one request agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.tensors import Array, Tensors


class Measure(NamedTuple):
    name: str
    # From the wanted answer and another, to a score for each decision: 1 is the same.
    compare: Callable[[Tensors, Tensors], Array]
    # Rounding changes its scores only a little, as it flips no decision.
    is_continuous: bool = False


def _same_label(wanted: Tensors, got: Tensors) -> Array:
    return np.asarray(wanted["label"][..., 0] == got["label"][..., 0])


def _same_text(wanted: Tensors, got: Tensors) -> Array:
    return np.asarray(wanted["text_output"] == got["text_output"])


def _by_error(wanted: Tensors, got: Tensors) -> Array:
    """The output that agrees least decides."""
    scores = []
    for name, a in wanted.items():
        if a.dtype.kind != "f":
            scores.append(np.mean(a == got[name]) if a.size else 1.0)
            continue
        a, b = a.astype(float), got[name].astype(float)
        differs = ~((a == b) | (np.isnan(a) & np.isnan(b)))
        size = np.linalg.norm(a[np.isfinite(a)]) + 1e-30
        error = np.linalg.norm(a[differs] - b[differs]) / size
        scores.append(1 - error if np.isfinite(error) else 0.0)
    return np.array(min(scores, default=1.0))


SAME_LABEL = Measure("same label", _same_label)
SAME_TEXT = Measure("same tokens", _same_text)
RELATIVE_ERROR = Measure("1 - relative error", _by_error, is_continuous=True)
