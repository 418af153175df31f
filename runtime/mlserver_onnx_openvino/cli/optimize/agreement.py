"""How far a model's answers agree with the original's, by what its task decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import RequestError
from ...core.messages import ModelInfo
from ...core.tensors import Array, Tensors
from ..measure.samples import Sample

# From two answers to one sample, to a score for each decision in them: 1 is the same.
_Measure = Callable[[Tensors, Tensors], Array]
_ABOVE_ZERO = 1e-9
_SAME_LABEL, _BY_ERROR = "same label", "1 - relative error"


@dataclass(frozen=True)
class Agreement:
    measure: str
    # The mean over all decisions, and that of the sample which agrees least.
    mean: float
    worst: float
    # The least score of a measure that is continuous, or 0 if a sample went unanswered.
    # A flipped label is no part of it, as any near tie may flip.
    floor: float

    def reaches(self, least_mean: float) -> bool:
        # Rounding must not fail a model that is asked to agree entirely.
        return self.mean >= least_mean - 1e-5 and self.floor >= max(
            least_floor(least_mean) - 1e-5, _ABOVE_ZERO * (least_mean > 0)
        )


def least_floor(least_mean: float) -> float:
    """One sample may be five times as far off as the samples are on average."""
    return max(1 - 5 * (1 - least_mean), 0)


def judge(
    info: ModelInfo,
    samples: Sequence[Sample],
    expected: Sequence[Tensors],
    found: Sequence[Tensors | RequestError],
) -> Agreement:
    """A refusal, or an answer of another shape, does not agree at all."""
    names, scores, floor = [], [], 1.0
    for sample, wanted, got in zip(samples, expected, found, strict=True):
        name, measure = _measure_for(info, sample, wanted)
        own = least = np.zeros(1)
        if not isinstance(got, RequestError) and _shapes(got) == _shapes(wanted):
            own, least = measure(wanted, got), np.ones(1)
            if measure in (_cosine, _by_error):
                floats = {n: a for n, a in wanted.items() if a.dtype.kind == "f"}
                least = measure(floats, got)
        floor = min(floor, float(np.clip(np.nan_to_num(least), 0, 1).min(initial=1)))
        names.append(name)
        scores.append(np.clip(np.nan_to_num(np.ravel(own).astype(float)), 0, 1))
    scores = [each for each in scores if each.size] or [np.ones(1)]
    return Agreement(
        " and ".join(dict.fromkeys(names)),
        float(np.concatenate(scores).mean()),
        float(min(each.mean() for each in scores)),
        floor,
    )


def _shapes(outputs: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in outputs.items()}


def _measure_for(
    info: ModelInfo, sample: Sample, wanted: Tensors
) -> tuple[str, _Measure]:
    task = info.task.name if info.task and not info.task.problem else ""
    if task in _BY_TASK and not sample.raw:
        # A lone class or a lone document leaves nothing to decide.
        is_lone = "score" in wanted and wanted["score"].shape[-1] == 1
        return (_BY_ERROR, _by_error) if is_lone else _BY_TASK[task]
    has_labels = any(info.labels_for(sample.raw).values())
    scores = _class_scores(wanted) if has_labels or "classification" in task else None
    if scores is None or wanted[scores].shape[-1] < 2:
        return _BY_ERROR, _by_error
    return _SAME_LABEL, lambda a, b: a[scores].argmax(-1) == b[scores].argmax(-1)


def _class_scores(outputs: Tensors) -> str | None:
    floats = (name for name, a in outputs.items() if a.dtype.kind == "f" and a.ndim)
    return "logits" if "logits" in outputs else next(floats, None)


def _same_label(wanted: Tensors, got: Tensors) -> Array:
    return np.asarray(wanted["label"][..., 0] == got["label"][..., 0])


def _cosine(wanted: Tensors, got: Tensors) -> Array:
    a, b = (answer["embedding"].astype(float) for answer in (wanted, got))
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where((a == b).all(axis=1), 1, (a * b).sum(axis=1) / (lengths + 1e-30))


def _same_order(wanted: Tensors, got: Tensors) -> Array:
    """Of each two documents that the original tells apart."""
    a, b = (np.subtract.outer(x["score"], x["score"]) for x in (wanted, got))
    return np.asarray(b[a > 0] > 0)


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


_BY_TASK: dict[str, tuple[str, _Measure]] = {
    "image_classification": (_SAME_LABEL, _same_label),
    "text_classification": (_SAME_LABEL, _same_label),
    "text_embedding": ("cosine", _cosine),
    "rerank": ("same rank order", _same_order),
    "text_generation": ("same tokens", _same_text),
    "text_to_text": ("same tokens", _same_text),
}
