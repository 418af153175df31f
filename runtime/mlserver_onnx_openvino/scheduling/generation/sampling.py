"""Chooses each token from its logits. The options mean what they do in transformers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import RequestError
from ...core.tensors import Array


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    # 0 means greedy decoding: the most likely token is always taken.
    temperature: float = 0.0
    # 0 means no limit.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    # Runs of tokens that must never be made, and tokens that must not come first.
    banned: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()
    forced_first: int | None = None
    forced_last: int | None = None


class Sampler:
    """Follows one sequence: call `append` with each token that it is to go on from."""

    def __init__(self, options: Sampling, prompt: Sequence[int]) -> None:
        self._options, self._prompt_length = options, len(prompt)
        self._random = np.random.default_rng(options.seed)
        self._tokens: list[int] = []
        self._seen: set[int] = set()
        # The tokens that may not follow each run of tokens.
        self._banned_after = defaultdict[tuple[int, ...], set[int]](set)
        for *start, last in options.banned:
            self._banned_after[tuple(start)].add(last)
        self._run_lengths = {len(start) for start in self._banned_after}
        if options.no_repeat_ngram_size:
            self._run_lengths.add(options.no_repeat_ngram_size - 1)
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        size = self._options.no_repeat_ngram_size
        if size and len(self._tokens) >= size - 1:
            self._banned_after[self._last(size - 1)].add(token)
        self._tokens.append(token)
        self._seen.add(token)

    def choose(self, logits: Array, margin: float = 0.0) -> int | None:
        """None if a change of `margin` in a logit could change a greedy choice."""
        options, made = self._options, len(self._tokens) - self._prompt_length
        if made == options.max_tokens - 1 and options.forced_last is not None:
            return options.forced_last
        if made == 0 and options.forced_first is not None:
            return options.forced_first
        scores = self._scores(logits, made)
        best = int(scores.argmax())  # That is a NaN's place, if there is one.
        if not np.isfinite(highest := scores[best]):
            raise RequestError("the model gave NaN or infinity as its best logit")
        if options.temperature:
            return self._draw(scores - highest)
        scores[best], penalty = -np.inf, options.repetition_penalty
        is_close = highest - scores.max() < margin * max(penalty, 1 / penalty)
        return None if is_close else best

    def _scores(self, logits: Array, made: int) -> Array:
        options, scores = self._options, logits.astype(np.float32)
        if (penalty := options.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, int, len(self._seen))
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        banned = [
            *(options.end_tokens if made < options.min_tokens else ()),
            *(options.banned_first if made == 0 else ()),
        ]
        for length in self._run_lengths:
            if length <= len(self._tokens):
                banned += self._banned_after.get(self._last(length), ())
        if banned:
            scores[banned] = -np.inf
        return scores

    def _draw(self, scores: Array) -> int:
        """The highest of the scores is 0."""
        options, tokens = self._options, None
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

    def _last(self, count: int) -> tuple[int, ...]:
        return tuple(self._tokens[len(self._tokens) - count :])
