"""Measures of how far two answers to one request agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.tensors import Array, Tensors


class Measure(NamedTuple):
    name: str
    # This takes the expected answer and another, and returns a score for each decision.
    # 1 means that they are the same.
    compare: Callable[[Tensors, Tensors], Array]
    # Rounding changes such a measure only a little, as it flips no decision.
    is_continuous: bool = False
    # Such a measure can compare answers of different shapes, such as lists of entities.
    takes_any_shapes: bool = False


def _same_label(expected: Tensors, actual: Tensors) -> Array:
    return np.asarray(expected["label"][..., 0] == actual["label"][..., 0])


def _same_text(expected: Tensors, actual: Tensors) -> Array:
    return np.asarray(expected["text_output"] == actual["text_output"])


def _cosine(expected: Tensors, actual: Tensors) -> Array:
    a, b = (answer["embedding"].astype(float) for answer in (expected, actual))
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where((a == b).all(axis=1), 1, (a * b).sum(axis=1) / (lengths + 1e-30))


def as_matches(matched: int, expected: int, actual: int) -> Array:
    """Returns a score for each item that either answer has.

    Their mean is the F1 score.
    """
    return np.arange(max(expected + actual, 1)) < (
        2 * matched if expected + actual else 1
    )


def _by_error(expected: Tensors, actual: Tensors) -> Array:
    """Returns 1 minus the relative error, for the output that agrees least."""
    scores = []
    for name, a in expected.items():
        if a.dtype.kind != "f":
            scores.append(np.mean(a == actual[name]) if a.size else 1.0)
            continue
        a = a.astype(float)
        b = actual[name].astype(float)
        differs = ~((a == b) | (np.isnan(a) & np.isnan(b)))
        size = np.linalg.norm(a[np.isfinite(a)]) + 1e-30
        error = np.linalg.norm(a[differs] - b[differs]) / size
        scores.append(1 - error if np.isfinite(error) else 0.0)
    return np.array(min(scores, default=1.0))


SAME_LABEL = Measure("same label", _same_label)
COSINE = Measure("cosine", _cosine, is_continuous=True)
SAME_TEXT = Measure("same tokens", _same_text)
RELATIVE_ERROR = Measure("1 - relative error", _by_error, is_continuous=True)
