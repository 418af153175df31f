"""The rules that change a token's scores before it is chosen, as in transformers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..core.tensors import Array

# Takes all tokens so far, the prompt's too, and changes the next one's scores in place.
# It follows one sequence, and may be called again with the same tokens.
LogitsProcessor = Callable[[Sequence[int], Array], None]
# Makes the processor that holds one sequence to a grammar. It takes the index of the
# first token that the grammar covers, and the end tokens.
Constraint = Callable[[int, Collection[int]], LogitsProcessor]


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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # Tokens, and what is added to the logit of each.
    logit_bias: tuple[tuple[int, float], ...] = ()
    constraint: Constraint | None = None
    # The next three matter only with several beams.
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalises: bool = False
    # Which of the choices for its prompt this is.
    choice: int = 0
    top_logprobs: int | None = None


def _repetition_penalty(options: Sampling, start: int) -> LogitsProcessor | None:
    penalty = options.repetition_penalty

    def process(tokens: Sequence[int], scores: Array) -> None:
        # A token that comes twice is written twice, with the same value.
        seen = np.array(tokens)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)

    return process if penalty != 1 else None


def _penalties(options: Sampling, start: int) -> LogitsProcessor | None:
    """As in OpenAI's API, these count only the tokens that were generated."""
    presence = options.presence_penalty
    frequency = options.frequency_penalty

    def process(tokens: Sequence[int], scores: Array) -> None:
        seen, counts = np.unique(np.array(tokens[start:], int), return_counts=True)
        scores[seen] -= presence + frequency * counts

    return process if presence or frequency else None


def _logit_bias(options: Sampling, start: int) -> LogitsProcessor | None:
    biases = dict(options.logit_bias)
    ids = np.array(list(biases), int)
    values = np.array(list(biases.values()))

    def process(tokens: Sequence[int], scores: Array) -> None:
        scores[ids] += values

    return process if biases else None


def _grammar(options: Sampling, start: int) -> LogitsProcessor | None:
    first = start + (options.forced_first is not None)
    return options.constraint(first, options.end_tokens) if options.constraint else None


def _min_tokens(options: Sampling, start: int) -> LogitsProcessor | None:
    def process(tokens: Sequence[int], scores: Array) -> None:
        if len(tokens) - start < options.min_tokens:
            scores[list(options.end_tokens)] = -np.inf

    return process if options.min_tokens > 0 else None


def _banned_first(options: Sampling, start: int) -> LogitsProcessor | None:
    def process(tokens: Sequence[int], scores: Array) -> None:
        if len(tokens) == start:
            scores[list(options.banned_first)] = -np.inf

    return process if options.banned_first else None


def _banned_runs(options: Sampling, start: int) -> LogitsProcessor | None:
    banned_after = defaultdict[tuple[int, ...], list[int]](list)
    for *first, last in options.banned:
        banned_after[tuple(first)].append(last)
    lengths = set(map(len, banned_after))

    def process(tokens: Sequence[int], scores: Array) -> None:
        for length in lengths:
            if length <= len(tokens):
                ending = tuple(tokens[len(tokens) - length :])
                scores[banned_after.get(ending, [])] = -np.inf

    return process if lengths else None


def _repeated_ngrams(options: Sampling, start: int) -> LogitsProcessor | None:
    size = options.no_repeat_ngram_size

    def process(tokens: Sequence[int], scores: Array) -> None:
        ids = np.array(tokens)
        # These become the starts of the n-grams that begin as the sequence ends.
        starts = np.arange(len(ids) - size + 1)
        for offset in range(size - 1):
            if not starts.size:
                return
            starts = starts[ids[starts + offset] == ids[offset + 1 - size]]
        scores[ids[starts + size - 1]] = -np.inf

    return process if size else None


def _forced_tokens(options: Sampling, start: int) -> LogitsProcessor | None:
    places = [(0, options.forced_first), (options.max_tokens - 1, options.forced_last)]
    forced = {start + place: token for place, token in places if token is not None}

    def process(tokens: Sequence[int], scores: Array) -> None:
        if (token := forced.get(len(tokens))) is not None:
            scores[:] = -np.inf
            scores[token] = 0

    return process if forced else None


# Each takes the options and the prompt's length, and gives None if it is not needed.
_FACTORIES = (
    _repetition_penalty,
    _penalties,
    _logit_bias,
    _min_tokens,
    _banned_first,
    _banned_runs,
    _repeated_ngrams,
    _grammar,
    _forced_tokens,
)


def processors_for(options: Sampling, prompt_length: int) -> list[LogitsProcessor]:
    return [found for make in _FACTORIES if (found := make(options, prompt_length))]
