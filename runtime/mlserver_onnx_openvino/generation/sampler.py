"""Chooses each token from its logits. The options mean what they do in transformers."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.errors import InvalidRequest, RequestError
from ..core.tensors import Array
from .logits_processors import processors_for
from .sampling_params import SamplingParams


class Scores(NamedTuple):
    """The model's log-probabilities of one token, and of the most likely tokens."""

    chosen: float
    top: list[tuple[int, float]]


class Sampler:
    """Follows one sequence. Call `append` with each token that is added to it."""

    def __init__(self, options: SamplingParams, prompt: Sequence[int]) -> None:
        self._options = options
        self._tokens = array.array("i", prompt)
        self._random = np.random.default_rng(options.seed)
        if options.choice:
            self._random = self._random.spawn(options.choice)[-1]
        self._processors = processors_for(options, len(prompt))

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def choose(self, logits: Array, margin: float = 0.0) -> int | None:
        """Returns None if `margin` in a logit could change a greedy choice."""
        options = self._options
        scores = logits.astype(np.float32)
        for process in self._processors:
            process(self._tokens, scores)
        # If there is a NaN, argmax finds it.
        best = int(scores.argmax())
        if not np.isfinite(highest := scores[best]):
            raise no_token_is_possible(logits)
        if options.temperature:
            return self._draw(scores - highest)
        scores[best] = -np.inf
        penalty = options.repetition_penalty
        is_close = highest - scores.max() < margin * max(penalty, 1 / penalty)
        return None if is_close else best

    def _draw(self, scores: Array) -> int:
        """Samples a token. The scores must be shifted so that the highest is 0."""
        options = self._options
        tokens = None
        if 0 < options.top_k < len(scores):
            lowest = np.partition(scores, -options.top_k)[-options.top_k]
            tokens = np.flatnonzero(scores >= lowest)
            scores = scores[tokens]
        with np.errstate(over="ignore"):
            weights = np.exp(scores.astype(np.float64) / options.temperature)
        if options.top_p < 1:
            descending = np.sort(weights)[::-1]
            totals = descending.cumsum()
            last = np.searchsorted(totals, options.top_p * totals[-1])
            weights[weights < descending[last]] = 0
        if options.min_p:
            weights[weights < options.min_p] = 0
        totals = weights.cumsum()
        drawn = np.searchsorted(totals, self._random.random() * totals[-1], "right")
        return int(drawn if tokens is None else tokens[drawn])


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def scores_of(logits: Array, token: int, count: int) -> Scores:
    values = log_softmax(logits)
    count = min(count, len(values))
    best = np.argpartition(-values, count - 1)[:count] if count else np.zeros(0, int)
    top = sorted(zip(best.tolist(), values[best].tolist(), strict=True))
    return Scores(float(values[token]), sorted(top, key=lambda pair: -pair[1]))


def no_token_is_possible(logits: Array) -> RequestError:
    if not np.isfinite(logits.max()):
        return RequestError("the model gave NaN or infinity as its best logit")
    return InvalidRequest(
        "the request's rules together rule out every token: relax its schema, "
        "`min_tokens`, `bad_words` or `no_repeat_ngram_size`"
    )
