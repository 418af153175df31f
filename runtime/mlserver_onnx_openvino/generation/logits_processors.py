"""The rules that change a token's scores before it is chosen, as in transformers."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..core.tensors import Array
from .sampling_params import LogitsProcessor, SamplingParams


def _repetition_penalty(options: SamplingParams, start: int) -> LogitsProcessor | None:
    penalty = options.repetition_penalty

    def process(tokens: Sequence[int], scores: Array) -> None:
        # A token that occurs twice is assigned twice, with the same value.
        seen = np.array(tokens)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)

    return process if penalty != 1 else None


def _penalties(options: SamplingParams, start: int) -> LogitsProcessor | None:
    """As in OpenAI's API, these count only the tokens that were generated."""
    presence = options.presence_penalty
    frequency = options.frequency_penalty

    def process(tokens: Sequence[int], scores: Array) -> None:
        seen, counts = np.unique(np.array(tokens[start:], int), return_counts=True)
        scores[seen] -= presence + frequency * counts

    return process if presence or frequency else None


def _logit_bias(options: SamplingParams, start: int) -> LogitsProcessor | None:
    biases = dict(options.logit_bias)
    ids = np.array(list(biases), int)
    values = np.array(list(biases.values()))

    def process(tokens: Sequence[int], scores: Array) -> None:
        scores[ids] += values

    return process if biases else None


def _min_tokens(options: SamplingParams, start: int) -> LogitsProcessor | None:
    def process(tokens: Sequence[int], scores: Array) -> None:
        if len(tokens) - start < options.min_tokens:
            scores[list(options.end_tokens)] = -np.inf

    return process if options.min_tokens > 0 else None


def _banned_first(options: SamplingParams, start: int) -> LogitsProcessor | None:
    def process(tokens: Sequence[int], scores: Array) -> None:
        if len(tokens) == start:
            scores[list(options.banned_first)] = -np.inf

    return process if options.banned_first else None


def _banned_runs(options: SamplingParams, start: int) -> LogitsProcessor | None:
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


def _repeated_ngrams(options: SamplingParams, start: int) -> LogitsProcessor | None:
    size = options.no_repeat_ngram_size

    def process(tokens: Sequence[int], scores: Array) -> None:
        ids = np.array(tokens)
        # Narrow these down to the starts of the n-grams that begin with the sequence's
        # last tokens.
        starts = np.arange(len(ids) - size + 1)
        for offset in range(size - 1):
            if not starts.size:
                return
            starts = starts[ids[starts + offset] == ids[offset + 1 - size]]
        scores[ids[starts + size - 1]] = -np.inf

    return process if size else None


def _forced_tokens(options: SamplingParams, start: int) -> LogitsProcessor | None:
    positions = [
        (0, options.forced_first),
        (options.max_tokens - 1, options.forced_last),
    ]
    forced = {
        start + position: token for position, token in positions if token is not None
    }

    def process(tokens: Sequence[int], scores: Array) -> None:
        if (token := forced.get(len(tokens))) is not None:
            scores[:] = -np.inf
            scores[token] = 0

    return process if forced else None


_FACTORIES = (
    _repetition_penalty,
    _penalties,
    _logit_bias,
    _min_tokens,
    _banned_first,
    _banned_runs,
    _repeated_ngrams,
)


def processors_for(
    options: SamplingParams, prompt_length: int
) -> list[LogitsProcessor]:
    # A forced token overrules everything else, so that processor comes last.
    factories = (*_FACTORIES, *options.extra_processors, _forced_tokens)
    processors = (factory(options, prompt_length) for factory in factories)
    return [processor for processor in processors if processor]
