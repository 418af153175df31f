"""`question_answering`: finds the answer to a question in a context."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ..core.errors import InvalidRequest, LoadError, TextTooLong
from ..core.messages import InferRequest
from ..core.parameters import Parameters
from ..core.tensors import Array, Tensors, TensorSpec
from .agreement import Measure
from .base import TaskModel
from .detection import ModelMetadata
from .samples import SAMPLE_TEXTS, filled
from .support.scores import activate, columns
from .support.window_task import (
    MAX_CHARACTERS,
    Scored,
    Window,
    WindowOptions,
    WindowTask,
)

_LOGITS = ("start_logits", "end_logits")
# Most of these models were trained on windows of this many tokens.
_DEFAULT_LENGTH = 384
# This many spans of each window count. Several may be the same words.
_CANDIDATES = 12


class _Parameters(Parameters):
    # In tokens. Both have the names that transformers gives them.
    max_answer_len: Annotated[int, Field(ge=1)] = 15
    handle_impossible_answer: bool = False


@dataclass
class _Answer:
    text: str
    score: float
    start: int
    end: int


def _same_answer(expected: Tensors, actual: Tensors) -> Array:
    return np.asarray(expected["answer"] == actual["answer"])


class QuestionAnswering(WindowTask):
    """It picks and scores a span as the pipeline of transformers does."""

    name = "question_answering"
    options_type = WindowOptions
    parameters_type = _Parameters
    measure = Measure("same answer", _same_answer, takes_any_shapes=True)
    exports = {"ForQuestionAnswering": "question-answering"}
    example = {"question": "Who sleeps?", "context": "A cat sleeps in the sun."}
    inputs = (
        TensorSpec("question", "BYTES", (-1,)),
        TensorSpec("context", "BYTES", (-1,)),
    )
    outputs = (
        TensorSpec("answer", "BYTES", (-1,)),
        TensorSpec("score", "FP32", (-1,)),
        TensorSpec("start", "INT64", (-1,)),
        TensorSpec("end", "INT64", (-1,)),
    )

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        return metadata.takes_only_text and metadata.outputs.keys() >= set(_LOGITS)

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, object]]]:
        question = filled(cls.inputs[:1], b"What was it?")
        return [
            (question | filled(cls.inputs[1:], t.encode()), {}) for t in SAMPLE_TEXTS
        ]

    def __init__(self, options: WindowOptions, model: TaskModel) -> None:
        super().__init__(options, model)
        if not {spec.name for spec in model.plan.signature.outputs} >= set(_LOGITS):
            raise LoadError(f"{self.name} needs the outputs {' and '.join(_LOGITS)}")
        self.length = min(self.length, options.max_length or _DEFAULT_LENGTH)
        self.max_length = self.length

    def preprocess(self, request: InferRequest, _: _Parameters) -> Iterator[Window]:
        questions, contexts = (
            self.texts_of(request.inputs[spec.name], spec.name) for spec in self.inputs
        )
        count = max(len(questions), len(contexts))
        if {len(questions), len(contexts)} - {1, count}:
            raise InvalidRequest(
                f"expected one question or context, or as many of each, got "
                f"{len(questions)} questions and {len(contexts)} contexts"
            )
        if len(contexts[0]) * (count // len(contexts)) > MAX_CHARACTERS:
            raise TextTooLong(
                f"the context, once for each question, is over the limit of "
                f"{MAX_CHARACTERS} characters: ask fewer at a time"
            )
        for number in range(count):
            if number < len(questions):
                (asked,) = self.tokens.tokenise([questions[number]])
            max_tokens = self.length // 2
            if not 0 < len(asked) <= max_tokens:
                raise InvalidRequest(
                    f"element {number} of input 'question': expected 1 to {max_tokens} "
                    f"tokens, got {'more' if asked else 'none'}"
                )
            if number < len(contexts):
                document = self.read(number, contexts[number])
            if not document.ids:
                raise InvalidRequest(f"element {number} of input 'context' is empty")
            yield from self.windows(document._replace(number=number), asked)

    def logits_of(self, outputs: Tensors) -> Array:
        return np.stack([outputs[name] for name in _LOGITS], -1)

    def postprocess(
        self, results: Sequence[Scored], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        groups = itertools.groupby(results, lambda r: r.window.document.number)
        answers = (self._best(windows, parameters) for _, windows in groups)
        return columns(
            self.outputs, [(a.text, a.score, a.start, a.end) for a in answers]
        )

    def _best(self, results: Iterable[Scored], parameters: _Parameters) -> _Answer:
        """Returns the best answer. The scores of spans with the same text add up."""
        answers: dict[str, _Answer] = {}
        # The first special token stands for no answer, in the models that know of that.
        skipped = min(self.tokens.offsets([0, 0])[0], 1)
        no_answer = 1.0
        for window, logits in results:
            rows = np.concatenate([logits[:skipped], logits[window.place]])
            starts, ends = activate(rows.T, "softmax")
            no_answer = min(no_answer, float(starts[0] * ends[0]) * skipped)
            words = window.document.word_spans[window.part]
            document = window.document
            longest = parameters.max_answer_len
            for first, last, score in _spans(starts[skipped:], ends[skipped:], longest):
                start, end = document.span(int(words[first, 0]), int(words[last, 1]))
                text = document.text[start:end]
                answer = answers.setdefault(text.lower(), _Answer(text, 0, start, end))
                answer.score += score
        best = max(answers.values(), key=lambda answer: answer.score)
        is_unanswered = parameters.handle_impossible_answer and no_answer > best.score
        return _Answer("", no_answer, 0, 0) if is_unanswered else best


def _spans(
    starts: Array, ends: Array, longest: int
) -> Iterator[tuple[int, int, float]]:
    """Returns the first and the last token of the likeliest spans, best first."""
    longest = min(longest, len(ends))
    padded = np.pad(ends, (0, longest - 1))
    later = np.lib.stride_tricks.sliding_window_view(padded, longest)
    scores = (starts[:, None] * later).ravel()
    best = np.argpartition(-scores, min(_CANDIDATES, len(scores)) - 1)[:_CANDIDATES]
    for index in sorted(best.tolist(), key=lambda at: (-scores[at], at)):
        first, more = divmod(index, longest)
        if first + more < len(ends):
            yield first, first + more, float(scores[index])


TASK = QuestionAnswering
