"""`token_classification`: a text in, its entities and their places out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.errors import LoadError
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors, TensorSpec
from .base import TaskModel, choose_output
from .support.agreement import Measure, as_matches
from .support.detection import Clues
from .support.scores import ClassNames, activate, columns
from .support.window_task import Scored, Window, WindowOptions, WindowTask

_OUTSIDE = "O"


class _Options(WindowOptions):
    output: str | None = None


class _Entity(NamedTuple):
    label: str
    word: str
    score: float
    start: int
    end: int
    # That of its text in the request.
    number: int


def _same_entities(wanted: Tensors, got: Tensors) -> Array:
    a, b = (
        set(zip(*(each[k] for k in ("index", "start", "end", "label")), strict=True))
        for each in (wanted, got)
    )
    return as_matches(len(a & b), len(a), len(b))


class TokenClassification(WindowTask):
    """It groups tokens as the `simple` aggregation of transformers does."""

    name, options_type = "token_classification", _Options
    measure = Measure("same entities", _same_entities, takes_any_shapes=True)
    exports = {"ForTokenClassification": "token-classification"}
    example = {"text_input": "Ada Lovelace lived in London."}
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (
        TensorSpec("label", "BYTES", (-1,)),
        TensorSpec("word", "BYTES", (-1,)),
        TensorSpec("score", "FP32", (-1,)),
        TensorSpec("start", "INT64", (-1,)),
        TensorSpec("end", "INT64", (-1,)),
        TensorSpec("index", "INT64", (-1,)),
    )

    @staticmethod
    def detect(clues: Clues) -> bool:
        return (
            clues.takes_only_text
            and clues.config.is_for("ForTokenClassification")
            and len(clues.outputs.get("logits", ())) == 3
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        super().__init__(options, model)
        output = choose_output(model, options.output, "logits")
        if len(shape := output.shape or ()) != 3:
            raise LoadError(
                f"{self.name}: expected output {output.name!r} to have a score for "
                "each text, token and class"
            )
        self._output = output.name
        self._is_activated = output.name in model.plan.probability_outputs
        self._names = ClassNames(model, self.config, shape[2])

    def preprocess(self, request: InferRequest, _: Parameters) -> Iterator[Window]:
        texts = self.texts_of(request.inputs["text_input"], "text_input")
        for number, text in enumerate(texts):
            yield from self.windows(self.read(number, text))

    def logits_of(self, outputs: Tensors) -> Array:
        return outputs[self._output]

    def postprocess(
        self, results: Sequence[Scored], request: InferRequest, _: Parameters
    ) -> Tensors:
        entities: list[_Entity] = []
        for _number, own in itertools.groupby(
            results, lambda r: r.window.document.number
        ):
            found = [list(self._entities(*result)) for result in own]
            entities += _without_overlaps(found) if len(found) > 1 else found[0]
        return columns(self.outputs, entities)

    def _entities(self, window: Window, logits: Array) -> Iterator[_Entity]:
        scores = activate(
            logits[window.place], "none" if self._is_activated else "softmax"
        )
        names, document = self._names.of(logits.shape[1]), window.document
        labels, best = [names[n] for n in scores.argmax(1).tolist()], scores.max(1)
        tags = [x[2:] if x.startswith(("B-", "I-")) else x for x in labels]
        starts = [
            at
            for at, label in enumerate(labels)
            if not at or label.startswith("B-") or tags[at] != tags[at - 1]
        ]
        spans = document.spans[window.part]
        for first, after in itertools.pairwise([*starts, len(labels)]):
            if (label := labels[first].split("-", 1)[-1]) != _OUTSIDE:
                start, end = document.span(
                    int(spans[first, 0]), int(spans[after - 1, 1])
                )
                score, word = float(best[first:after].mean()), document.text[start:end]
                yield _Entity(label, word, score, start, end, document.number)


def _without_overlaps(by_window: list[list[_Entity]]) -> list[_Entity]:
    """A window's edge may cut an entity, so the longer of two wins, then the surer."""
    kept: list[_Entity] = []
    for entity in sorted(itertools.chain(*by_window), key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda e: (e.end - e.start, e.score))
        else:
            kept.append(entity)
    return kept


TASK = TokenClassification
