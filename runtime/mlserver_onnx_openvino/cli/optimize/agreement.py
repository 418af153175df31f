"""How far a model's answers agree with the original's, by what its task decides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...config.model_info import ModelInfo
from ...core.errors import RequestError
from ...core.tensors import Tensors
from ...tasks.agreement import RELATIVE_ERROR, SAME_LABEL, Measure
from ...tasks.registry import TASKS
from ..measure.samples import SampleRequest

_ABOVE_ZERO = 1e-9


@dataclass(frozen=True)
class Agreement:
    measure: str
    # The mean over all decisions, and that of the sample which agrees least.
    mean: float
    worst: float
    # The least score of a measure that is continuous, or 0 if a sample went unanswered.
    # A flipped label is no part of it, as any near tie may flip.
    floor: float
    # Only of a generator. Its `floor` is the share of equal next tokens.
    kl_divergence: float | None = None
    same_next_token: float | None = None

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
    samples: Sequence[SampleRequest],
    expected: Sequence[Tensors],
    found: Sequence[Tensors | RequestError],
) -> Agreement:
    """A refusal does not agree at all. Nor, for most tasks, does another shape."""
    names = []
    scores = []
    floor = 1.0
    for sample, wanted, got in zip(samples, expected, found, strict=True):
        name, measure, is_continuous, takes_any_shapes = _measure_for(
            info, sample, wanted
        )
        own = least = np.zeros(1)
        if not isinstance(got, RequestError) and (
            takes_any_shapes or _shapes(got) == _shapes(wanted)
        ):
            own = measure(wanted, got)
            least = np.ones(1)
            if is_continuous:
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


def _measure_for(info: ModelInfo, sample: SampleRequest, wanted: Tensors) -> Measure:
    task = info.task.name if info.task else ""
    if task in TASKS and not sample.raw:
        # A lone class or a lone document leaves nothing to decide.
        own = TASKS[task].measure
        is_lone = np.shape(wanted.get("score", 0))[-1:] == (1,)
        return RELATIVE_ERROR if is_lone and not own.takes_any_shapes else own
    has_labels = any(info.labels_for(sample.raw).values())
    classifies = task in TASKS and TASKS[task].measure is SAME_LABEL
    scores = _class_scores(wanted) if has_labels or classifies else None
    if scores is None or wanted[scores].shape[-1] < 2:
        return RELATIVE_ERROR
    return Measure(
        SAME_LABEL.name, lambda a, b: a[scores].argmax(-1) == b[scores].argmax(-1)
    )


def _class_scores(outputs: Tensors) -> str | None:
    floats = (name for name, a in outputs.items() if a.dtype.kind == "f" and a.ndim)
    return "logits" if "logits" in outputs else next(floats, None)
