"""Turns a classifier's output into its likeliest labels."""

from collections.abc import Sequence
from typing import Any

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
        self._config = config
        self._chosen = chosen
        plan = model.plan
        is_declared = config.architectures or config.problem_type
        if not chosen and (
            output.name in plan.probability_outputs
            or (not is_declared and _gives_probabilities(plan, output.name))
        ):
            self._chosen = "none"
        # In a vector, the classes cannot be told from the rows before a run.
        width = width_of(output) if len(output.shape or ()) > 1 else None
        self.names = ClassNames(model, config, width)

    def best(
        self, logits: Array, count: int, activation: Activation | None = None
    ) -> Tensors:
        """Returns the `count` best labels and scores for each row of `logits`."""
        names = self.names.of(logits.shape[1])
        activation = (
            activation or self._chosen or self._config.activation(logits.shape[1])
        )
        scores = activate(logits, activation)
        # Large logits can all come out as 1.0, and still have an order.
        best = np.argsort(-logits, axis=1, kind="stable")[:, :count]
        labels = [[names[index].encode() for index in row] for row in best]
        return {
            "label": np.array(labels, object),
            "score": np.take_along_axis(scores, best, 1),
        }


class ClassNames:
    """The names from labels.txt or config.json. `count` is the graph's, if known."""

    def __init__(self, model: TaskModel, config: Config, count: int | None) -> None:
        self._from_file = read_labels(model.folders)
        self.stated: Labels = self._from_file or config.labels
        # transformers leaves these names out of config.json.
        self._prefix = "LABEL_" if config.architectures else ""
        if count and count > 0 and (problem := self._mismatch(count)):
            raise LoadError(problem)

    def of(self, count: int) -> Labels:
        """Returns the names for a run that gave this many classes."""
        if problem := self._mismatch(count):
            raise RequestError(problem)
        return self.stated or tuple(f"{self._prefix}{n}" for n in range(count))

    def _mismatch(self, count: int) -> str | None:
        if len(self.stated) in (0, count):
            return None
        if self._from_file:
            return mismatch(self.stated, count)
        return f"config.json has {len(self.stated)} labels for {count} classes"


def _gives_probabilities(plan: ExecutionPlan, output: str) -> bool:
    """Returns whether each row of its answers to the probes is a distribution."""
    answers = [np.atleast_2d(sample.outputs[output]) for sample in plan.samples]
    rows = [row for answer in answers for row in answer]
    return bool(rows) and all(
        row.size > 1 and row.min() >= 0 and abs(row.sum() - 1) < 0.01 for row in rows
    )


def activate(values: Array, activation: Activation) -> Array:
    """Applies the activation. A softmax is over the last axis."""
    if activation == "none":
        return values
    if activation == "sigmoid":
        result: Array = np.exp(-np.logaddexp(0, -values))
        return result
    powers: Array = np.exp(values - values.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def columns(specs: Sequence[TensorSpec], rows: Sequence[Sequence[Any]]) -> Tensors:
    """Returns an output for each of `specs`, from rows that have a value for each."""
    outputs = {}
    for at, spec in enumerate(specs):
        values = [row[at].encode() if spec.dtype.hasobject else row[at] for row in rows]
        shape = (len(rows), *(spec.shape or ())[1:])
        outputs[spec.name] = np.array(values, spec.dtype).reshape(shape)
    return outputs
