"""Measures of how far two answers to one request agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.tensors import Array, Tensors


class Measure(NamedTuple):
    name: str
    # From the wanted answer and another, to a score for each decision: 1 is the same.
    compare: Callable[[Tensors, Tensors], Array]
    # Rounding changes its scores only a little, as it flips no decision.
    is_continuous: bool = False
    # It compares answers of any shapes, such as lists of what was found.
    takes_any_shapes: bool = False


def _same_label(wanted: Tensors, got: Tensors) -> Array:
    return np.asarray(wanted["label"][..., 0] == got["label"][..., 0])


def _same_text(wanted: Tensors, got: Tensors) -> Array:
    return np.asarray(wanted["text_output"] == got["text_output"])


def _cosine(wanted: Tensors, got: Tensors) -> Array:
    a, b = (answer["embedding"].astype(float) for answer in (wanted, got))
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where((a == b).all(axis=1), 1, (a * b).sum(axis=1) / (lengths + 1e-30))


def as_matches(matched: int, wanted: int, got: int) -> Array:
    """A score for each thing that either answer has found. Their mean is the F1."""
    return np.arange(max(wanted + got, 1)) < (2 * matched if wanted + got else 1)


def _by_error(wanted: Tensors, got: Tensors) -> Array:
    """The output that agrees least decides."""
    scores = []
    for name, a in wanted.items():
        if a.dtype.kind != "f":
            scores.append(np.mean(a == got[name]) if a.size else 1.0)
            continue
        a = a.astype(float)
        b = got[name].astype(float)
        differs = ~((a == b) | (np.isnan(a) & np.isnan(b)))
        size = np.linalg.norm(a[np.isfinite(a)]) + 1e-30
        error = np.linalg.norm(a[differs] - b[differs]) / size
        scores.append(1 - error if np.isfinite(error) else 0.0)
    return np.array(min(scores, default=1.0))


SAME_LABEL = Measure("same label", _same_label)
COSINE = Measure("cosine", _cosine, is_continuous=True)
SAME_TEXT = Measure("same tokens", _same_text)
RELATIVE_ERROR = Measure("1 - relative error", _by_error, is_continuous=True)
