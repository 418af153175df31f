"""`zero_shot_classification`: a text and any labels in, a score for each label out."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.errors import InvalidRequest, LoadError
from ..core.long_texts import MAX_CHARACTERS_PER_TOKEN
from ..core.messages import InferRequest
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec, listed
from ..scheduling.tokens import Text
from .base import TaskModel
from .detection import ModelMetadata
from .support.scores import activate
from .support.text_task import MAX_TEXTS
from .text_classification import (
    ClassifierOptions,
    ClassifierParameters,
    TextClassification,
)

_LABELS = "candidate_labels"
_PLACEHOLDER = "{}"
# The reply repeats each label for each text. A long word may be a single unknown token.
_MAX_LABEL_LENGTH = 1000


class _Options(ClassifierOptions):
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False


class _Parameters(ClassifierParameters):
    hypothesis_template: str | None = None
    multi_label: bool | None = None


def _index(labels: Sequence[object], *starts: str) -> int | None:
    indices = (n for n, x in enumerate(labels) if str(x).lower().startswith(starts))
    return next(indices, None)


class ZeroShotClassification(TextClassification):
    """Asks whether the text entails each label. Without labels, it only classifies."""

    name = "zero_shot_classification"
    options_type = _Options
    parameters_type = _Parameters
    example = {"text_input": "The kettle is broken.", _LABELS: ["repair", "billing"]}
    optional_inputs = (
        *TextClassification.optional_inputs,
        TensorSpec(_LABELS, "BYTES", (-1,)),
    )

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        labels = list(metadata.config.id2label.values())
        return (
            metadata.scores_texts
            and len(labels) > 1
            and _index(labels, "entail") is not None
        )

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, Any]]]:
        labels = {_LABELS: np.array([b"travel", b"weather"], object)}
        return [(inputs | labels, {}) for inputs, _ in super().sample_requests()[:4]]

    def __init__(self, options: _Options, model: TaskModel) -> None:
        super().__init__(options, model)
        self._defaults = options
        names = self.classes.names.stated
        if (entailment := _index(names, "entail")) is None or len(names) < 2:
            raise LoadError(
                f"{self.name} needs a label `entailment` and another, but the model "
                f"has {listed(names) or 'no names for its classes'}"
            )
        if options.hypothesis_template.count(_PLACEHOLDER) != 1:
            raise LoadError("pipeline.hypothesis_template: put one {} for the label")
        self._is_activated = self.output in model.plan.probability_outputs
        against = _index(names, "contradict", "not_entail", "non_entail")
        # transformers takes the first class that is left, or the last.
        usual = 0 if entailment else len(names) - 1
        self._columns = [usual if against is None else against, entailment]

    def preprocess(self, request: InferRequest, parameters: Any) -> Iterator[Text]:
        inputs = request.inputs
        if _LABELS not in inputs:
            if parameters.hypothesis_template or parameters.multi_label:
                raise InvalidRequest(f"those parameters need the input {_LABELS!r}")
            return super().preprocess(request, parameters)
        if "text_pair" in inputs:
            raise InvalidRequest(f"expected either 'text_pair' or {_LABELS!r}")
        if parameters.function_to_apply:
            raise InvalidRequest(f"expected either 'function_to_apply' or {_LABELS!r}")
        texts = inputs["text_input"]
        width = len(inputs[_LABELS])
        if not 1 <= len(texts) * width <= MAX_TEXTS:
            raise InvalidRequest(
                f"expected 1 to {MAX_TEXTS} pairs of a text and a label, got "
                f"{len(texts)} texts and {width} labels"
            )
        return self._pairs(texts, decoded(inputs[_LABELS], _LABELS), parameters)

    def _pairs(
        self, texts: Array, labels: Sequence[str], parameters: _Parameters
    ) -> Iterator[Text]:
        requested = parameters.hypothesis_template
        template = (
            self._defaults.hypothesis_template if requested is None else requested
        )
        # A cut takes from the longer of a pair, and must never take from a label.
        max_tokens = (self.tokens.max_length - self.tokens.special_count(2)) // 2
        # The length is checked before the template is copied for each label.
        if (
            template.count(_PLACEHOLDER) != 1
            or len(template) > max_tokens * MAX_CHARACTERS_PER_TOKEN
        ):
            raise InvalidRequest(
                "parameter 'hypothesis_template': expected a short sentence with one "
                "{}, where the label goes"
            )
        hypotheses = []
        for number, label in enumerate(labels):
            if len(label) > _MAX_LABEL_LENGTH:
                raise InvalidRequest(
                    f"element {number} of input {_LABELS!r}: expected at most "
                    f"{_MAX_LABEL_LENGTH} characters, got {len(label)}"
                )
            sentence = template.replace(_PLACEHOLDER, label)
            (ids,) = self.tokens.tokenise([sentence])
            if not label.strip() or len(ids) > max_tokens:
                raise InvalidRequest(
                    f"element {number} of input {_LABELS!r}: expected a label that has "
                    f"at most {max_tokens} tokens in its template, and is not blank"
                )
            hypotheses.append((ids, sentence))
        for number, text in enumerate(decoded(texts, "text_input")):
            (premise,) = self.tokens.tokenise([text])
            for ids, sentence in hypotheses:
                parts = (premise, ids), (text, sentence)
                yield self.assemble("text_input", number, parameters, parts)

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, parameters: Any
    ) -> Tensors:
        if (labels := request.inputs.get(_LABELS)) is None:
            return super().postprocess(results, request, parameters)
        logits = np.array(results)[:, self._columns].reshape(-1, len(labels), 2)
        if self._is_activated:
            logits = np.log(np.maximum(logits, np.finfo(np.float32).tiny))
        requested = parameters.multi_label
        if (self._defaults.multi_label if requested is None else requested) or len(
            labels
        ) == 1:
            ranks = logits[..., 1] - logits[..., 0]
            scores = activate(ranks, "sigmoid")
        else:
            ranks = logits[..., 1]
            scores = activate(ranks, "softmax")
        count = parameters.top_k or self._defaults.top_k
        best = np.argsort(-ranks, axis=1, kind="stable")[:, :count]
        return {"label": labels[best], "score": np.take_along_axis(scores, best, 1)}


TASK = ZeroShotClassification
