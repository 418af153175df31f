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
    # `mean` is over all decisions. `worst` is the mean of the sample that agrees least.
    mean: float
    worst: float
    # This is the lowest score of a continuous measure, or 0 if a sample was refused. A
    # flipped label does not count here, as any near tie may flip.
    floor: float
    # Only a generator has these two. Its `floor` is the share of equal next tokens.
    kl_divergence: float | None = None
    same_next_token: float | None = None

    def reaches(self, min_mean: float) -> bool:
        # Rounding must not fail a model that is asked to agree entirely.
        min_floor = min_floor_for(min_mean) - 1e-5
        if min_mean > 0:
            min_floor = max(min_floor, _ABOVE_ZERO)
        return self.mean >= min_mean - 1e-5 and self.floor >= min_floor


def min_floor_for(min_mean: float) -> float:
    """One sample may be five times as far off as the samples are on average."""
    return max(1 - 5 * (1 - min_mean), 0)


def judge(
    info: ModelInfo,
    samples: Sequence[SampleRequest],
    expected: Sequence[Tensors],
    actual_answers: Sequence[Tensors | RequestError],
) -> Agreement:
    """Compares the answers.

    A refusal scores 0, and for most tasks so does another shape.
    """
    names = []
    scores = []
    floor = 1.0
    for sample, reference, answer in zip(
        samples, expected, actual_answers, strict=True
    ):
        name, measure, is_continuous, takes_any_shapes = _measure_for(
            info, sample, reference
        )
        sample_scores = np.zeros(1)
        lowest = np.zeros(1)
        if not isinstance(answer, RequestError) and (
            takes_any_shapes or _shapes(answer) == _shapes(reference)
        ):
            sample_scores = measure(reference, answer)
            lowest = np.ones(1)
            if is_continuous:
                floats = {n: a for n, a in reference.items() if a.dtype.kind == "f"}
                lowest = measure(floats, answer)
        floor = min(floor, float(np.clip(np.nan_to_num(lowest), 0, 1).min(initial=1)))
        names.append(name)
        scores.append(
            np.clip(np.nan_to_num(np.ravel(sample_scores).astype(float)), 0, 1)
        )
    scores = [each for each in scores if each.size] or [np.ones(1)]
    return Agreement(
        " and ".join(dict.fromkeys(names)),
        float(np.concatenate(scores).mean()),
        float(min(each.mean() for each in scores)),
        floor,
    )


def _shapes(outputs: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in outputs.items()}


def _measure_for(info: ModelInfo, sample: SampleRequest, expected: Tensors) -> Measure:
    task = info.task.name if info.task else ""
    if task in TASKS and not sample.raw:
        # A single class or a single document leaves nothing to decide.
        measure = TASKS[task].measure
        is_lone = np.shape(expected.get("score", 0))[-1:] == (1,)
        return RELATIVE_ERROR if is_lone and not measure.takes_any_shapes else measure
    has_labels = any(info.labels_for(sample.raw).values())
    classifies = task in TASKS and TASKS[task].measure is SAME_LABEL
    scores = _class_scores(expected) if has_labels or classifies else None
    if scores is None or expected[scores].shape[-1] < 2:
        return RELATIVE_ERROR
    return Measure(
        SAME_LABEL.name, lambda a, b: a[scores].argmax(-1) == b[scores].argmax(-1)
    )


def _class_scores(outputs: Tensors) -> str | None:
    floats = (name for name, a in outputs.items() if a.dtype.kind == "f" and a.ndim)
    return "logits" if "logits" in outputs else next(floats, None)
