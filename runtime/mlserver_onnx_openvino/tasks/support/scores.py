"""From a classifier's output to its likeliest labels."""

import numpy as np

from ...config.hub.model_config import Activation, Config
from ...config.labels import mismatch, read_labels, width_of
from ...core.errors import LoadError, RequestError
from ...core.tensors import Array, Labels, Tensors, TensorSpec
from ...engine.plan import ExecutionPlan
from ..base import TaskModel

OUTPUTS = (
    TensorSpec("label", "BYTES", (-1, -1)),
    TensorSpec("score", "FP32", (-1, -1)),
)


class Classes:
    """`chosen` is the activation that the settings name, if they do."""

    def __init__(
        self,
        model: TaskModel,
        output: TensorSpec,
        config: Config,
        chosen: Activation | None,
    ) -> None:
        self._config, self._chosen = config, chosen
        plan, is_declared = model.plan, config.architectures or config.problem_type
        if not chosen and (
            output.name in plan.probability_outputs
            or (not is_declared and _gives_probabilities(plan, output.name))
        ):
            self._chosen = "none"
        self._from_file = read_labels(model.folders)
        self._labels: Labels = self._from_file or config.labels
        # In a vector, the classes cannot be told from the rows before a run.
        width = width_of(output) if len(output.shape or ()) > 1 else None
        if width and (problem := self._mismatch(width)):
            raise LoadError(problem)

    def best(self, logits: Array, count: int) -> Tensors:
        """`logits` has a row for each picture or text."""
        if problem := self._mismatch(logits.shape[1]):
            raise RequestError(problem)
        activation = self._chosen or self._config.activation(logits.shape[1])
        scores = np.stack([activate(row, activation) for row in logits])
        # Large logits can all come out as 1.0, and still have an order.
        best = np.argsort(-logits, axis=1, kind="stable")[:, :count]
        labels = [[self._label(index).encode() for index in row] for row in best]
        return {
            "label": np.array(labels, object),
            "score": np.take_along_axis(scores, best, 1),
        }

    def _label(self, index: int) -> str:
        if self._labels:
            return self._labels[index]
        # transformers leaves these names out of config.json.
        return f"LABEL_{index}" if self._config.architectures else str(index)

    def _mismatch(self, width: int) -> str | None:
        if len(self._labels) in (0, width):
            return None
        if self._from_file:
            return mismatch(self._labels, width)
        return f"config.json has {len(self._labels)} labels for {width} classes"


def _gives_probabilities(plan: ExecutionPlan, output: str) -> bool:
    """Whether each row of its answers to the generated requests is a distribution."""
    answers = [np.atleast_2d(sample.outputs[output]) for sample in plan.samples]
    rows = [row for answer in answers for row in answer]
    return bool(rows) and all(
        row.size > 1 and row.min() >= 0 and abs(row.sum() - 1) < 0.01 for row in rows
    )


def activate(values: Array, activation: Activation) -> Array:
    if activation == "none":
        return values
    if activation == "sigmoid":
        result: Array = np.exp(-np.logaddexp(0, -values))
        return result
    powers: Array = np.exp(values - values.max())
    return powers / float(powers.sum())
