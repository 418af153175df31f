"""`token_classification`: a text in, its entities and their positions out."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..config.hub.model_config import Activation
from ..core.errors import LoadError
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors, TensorSpec
from .agreement import Measure, as_matches
from .base import TaskModel, choose_output
from .detection import ModelMetadata
from .support.scores import ClassNames, activate, columns
from .support.window_task import Scored, Window, WindowOptions, WindowTask

_OUTSIDE = "O"
# The prefixes of the schemes BIO, BIOES, BILOU and BMES.
_LABEL = re.compile(r"(?:([BIESLUM])-)?(.*)", re.DOTALL)
_OPENING_PREFIXES = ("B", "S", "U")
_CLOSING_PREFIXES = ("E", "L", "S", "U")
# These have the meanings that transformers gives them.
_Strategy = Literal["first", "average", "max", "simple", "none"]


class _Options(WindowOptions):
    output: str | None = None
    aggregation_strategy: _Strategy = "first"


class _Parameters(Parameters):
    aggregation_strategy: _Strategy | None = None


class _Unit(NamedTuple):
    """A word or a token, with its likeliest label."""

    label: str
    score: float
    start: int
    end: int


class _Entity(NamedTuple):
    label: str
    word: str
    score: float
    start: int
    end: int
    # This is the index of its text in the request.
    number: int


def _same_entities(expected: Tensors, actual: Tensors) -> Array:
    a, b = (
        set(zip(*(each[k] for k in ("index", "start", "end", "label")), strict=True))
        for each in (expected, actual)
    )
    return as_matches(len(a & b), len(a), len(b))


class TokenClassification(WindowTask):
    """It gives each word a label, and joins the words of each entity."""

    parameters_type = _Parameters
    has_variable_results = True

    name = "token_classification"
    options_type = _Options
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
    def detect(metadata: ModelMetadata) -> bool:
        return (
            metadata.takes_only_text
            and metadata.config.is_for("ForTokenClassification")
            and len(metadata.outputs.get("logits", ())) == 3
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        super().__init__(options, model)
        output = choose_output(model, options.output, "logits")
        shape = output.shape or ()
        if len(shape) != 3:
            raise LoadError(
                f"{self.name}: expected output {output.name!r} to have a score for "
                "each text, token and class"
            )
        self._output = output.name
        self._strategy = options.aggregation_strategy
        self._is_activated = output.name in model.plan.probability_outputs
        self._names = ClassNames(model, self.config, shape[2])

    def preprocess(self, request: InferRequest, _: Parameters) -> Iterator[Window]:
        texts = self.texts_of(request.inputs["text_input"], "text_input")
        for number, text in enumerate(texts):
            yield from self.windows(self.read(number, text))

    def logits_of(self, outputs: Tensors) -> Array:
        return outputs[self._output]

    def postprocess(
        self, results: Sequence[Scored], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        strategy = parameters.aggregation_strategy or self._strategy
        entities: list[_Entity] = []
        for _number, windows in itertools.groupby(
            results, lambda r: r.window.document.number
        ):
            by_window = [list(self._entities(result, strategy)) for result in windows]
            entities += (
                _without_overlaps(by_window) if len(by_window) > 1 else by_window[0]
            )
        return columns(self.outputs, entities)

    def _entities(self, result: Scored, strategy: _Strategy) -> Iterator[_Entity]:
        document = result.window.document
        units = self._units(result, strategy)
        if strategy == "none":
            groups = [(unit.label, [unit]) for unit in units]
        else:
            groups = _grouped(units)
        for label, members in groups:
            if label != _OUTSIDE:
                start, end = document.span(members[0].start, members[-1].end)
                score = sum(unit.score for unit in members) / len(members)
                word = document.text[start:end]
                yield _Entity(label, word, score, start, end, document.number)

    def _units(self, result: Scored, strategy: _Strategy) -> list[_Unit]:
        window, logits = result
        activation: Activation = "none" if self._is_activated else "softmax"
        scores = activate(logits[window.place], activation)
        spans = window.document.spans[window.part]
        if strategy not in ("simple", "none"):
            # A word that began before this window was labelled in the one before.
            starts = np.flatnonzero(window.document.starts_word[window.part])
            spans = window.document.word_spans[window.part][starts]
            scores = _word_scores(scores, starts, strategy)
        names = self._names.of(logits.shape[1])
        labels = [names[index] for index in scores.argmax(1).tolist()]
        rows = zip(labels, scores.max(1).tolist(), spans.tolist(), strict=True)
        return [_Unit(label, score, *span) for label, score, span in rows]


def _word_scores(scores: Array, starts: Array, strategy: _Strategy) -> Array:
    """Turns a row of scores for each token into one for each word."""
    if strategy == "first" or not starts.size:
        return np.asarray(scores[starts])
    words = np.split(scores, starts)[1:]
    if strategy == "average":
        return np.array([tokens.mean(0) for tokens in words])
    return np.array([tokens[tokens.max(1).argmax()] for tokens in words])


def _grouped(units: list[_Unit]) -> list[tuple[str, list[_Unit]]]:
    """Returns each entity's label without its prefix, and its words."""
    groups: list[tuple[str, list[_Unit]]] = []
    open_label = None
    for unit in units:
        match = _LABEL.fullmatch(unit.label)
        assert match
        prefix, label = match.groups()
        if label != open_label or prefix in _OPENING_PREFIXES:
            groups.append((label, []))
        groups[-1][1].append(unit)
        open_label = None if prefix in _CLOSING_PREFIXES else label
    return groups


def _without_overlaps(by_window: list[list[_Entity]]) -> list[_Entity]:
    """Merges the windows' entities. Of two that overlap, the longer one wins."""
    kept: list[_Entity] = []
    for entity in sorted(itertools.chain(*by_window), key=lambda each: each.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda e: (e.end - e.start, e.score))
        else:
            kept.append(entity)
    return kept


TASK = TokenClassification
