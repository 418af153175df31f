"""Makes a decoder continue generated prompts, alone and together, to compare logits."""

import itertools
from collections.abc import Sequence

import numpy as np

from ....core.tensors import Array
from ...cache import Cache
from ...decoder import Decoder, Features, Prompt
from ...layout import CacheLayout

_STEPS = 3
# This is small enough for the short prompts to take several runs.
CHUNK_TOKENS = 4
# The long prompt passes the distance at which T5 stops telling positions apart.
_SHORT_LENGTHS = (3, 9, 6)
_LONG_LENGTH = 140
_TIMED_LENGTH = 32
# High ids are often rare or unused, and an encoder may have fewer ids than its decoder.
_MAX_IDS = 1000
# Rounding moves a logit by less than the sum of two shares: one of the spread of the
# logits, and one of the largest logit.
_SHARE_OF_SPREAD = 1e-3
_SHARE_OF_LARGEST = 1e-5
# Quantising the activations moves the logits by less than this share of their spread.
_QUANTISED_SHARE = 0.1


class CheckPrompts:
    """Runs trial prompts, and returns the logits after each prompt and each further
    token.

    The further tokens are fixed beforehand, so that all decoders read the same ones.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self._random = np.random.default_rng(0)
        self._has_encoder = layout.has_encoder
        self._ids = min(layout.vocabulary, _MAX_IDS)
        # An encoder of features takes long, so two inputs take turns.
        features = []
        if layout.features:
            shape = (2, *layout.features.shape)
            for values in self._random.uniform(-1, 1, shape).astype(np.float32):
                features.append(Features(values, layout.encoded_length))
        self._features = itertools.cycle(features)
        longest = min(_LONG_LENGTH, (layout.positions or _MAX_IDS) - _STEPS - 1)
        self._following = self._tokens(_STEPS)
        self.unequal = [self._prompt(min(n, longest)) for n in _SHORT_LENGTHS]
        self.equal = [self.unequal[0], self._prompt(min(_SHORT_LENGTHS[0], longest))]
        self.long = self._prompt(longest)
        self.timed = self._prompt(min(_TIMED_LENGTH, longest - 1))

    def alone(self, decoder: Decoder, prompts: Sequence[Prompt]) -> Array:
        return np.concatenate([self.together(decoder, [p]) for p in prompts])

    def together(
        self, decoder: Decoder, prompts: Sequence[Prompt], delay: int = 0
    ) -> Array:
        """Runs the prompts in a batch.

        Each joins `delay` steps after the last, and leaves when done.
        """
        all_logits: list[list[Array]] = [[] for _ in prompts]
        rows: dict[int, tuple[Cache, int]] = {}
        for step in range(_STEPS + delay * (len(prompts) - 1)):
            before = set(rows)
            for number, prompt in enumerate(prompts):
                if step == number * delay:
                    cache, logits = decoder.prefill(prompt)
                    rows[number] = (cache, 0)
                    all_logits[number] = [logits[0]]
                elif len(all_logits[number]) > _STEPS:
                    rows.pop(number, None)
            if set(rows) != before:
                cache, new_rows = decoder.regroup(list(rows.values()))
                placed = sorted(zip(new_rows, rows, strict=True))
                rows = {number: (cache, row) for row, number in placed}
            tokens = [self._following[len(all_logits[number]) - 1] for number in rows]
            for number, row in zip(rows, decoder.step(cache, tokens), strict=True):
                all_logits[number].append(row)
        return np.array(all_logits, np.float32)

    def in_one_run(self, decoder: Decoder, prompt: Prompt) -> Array:
        """Returns only the last logits, from a run that uses no cache."""
        whole = Prompt(prompt.encoder_inputs, [*prompt.tokens, *self._following])
        return np.array(decoder.prefill(whole)[1][0], np.float32)

    def _prompt(self, length: int) -> Prompt:
        tokens = self._tokens(max(length, 1))
        if features := next(self._features, None):
            return Prompt(features, tokens)
        return Prompt(tokens, [0]) if self._has_encoder else Prompt([], tokens)

    def _tokens(self, count: int) -> list[int]:
        return [int(token) for token in self._random.integers(self._ids, size=count)]


def rounding_error(expected: Array, actual: Array) -> float | None:
    """Returns the largest difference between the logits, or None if it is more than
    rounding.
    """
    is_finite = np.isfinite(expected)
    if expected.shape != actual.shape or not np.array_equal(
        is_finite, np.isfinite(actual)
    ):
        return None
    finite_expected = expected[is_finite].astype(float)
    finite_actual = actual[is_finite]
    # A graph may rule tokens out with a huge negative logit.
    ordinary = finite_expected[np.abs(finite_expected) < 1e6]
    if not ordinary.size:
        return None
    allowed = (
        _SHARE_OF_SPREAD * ordinary.std() + _SHARE_OF_LARGEST * np.abs(ordinary).max()
    )
    error = float(np.abs(finite_expected - finite_actual).max())
    return error if error <= allowed else None


def quantisation_error(expected: Array, actual: Array) -> float | None:
    """The logits' overall difference, or None if quantisation does not explain it."""
    if expected.shape != actual.shape:
        return None
    # Adding a number to all of a token's logits changes nothing.
    error = float((expected - actual).std(-1).mean())
    return error if error <= _QUANTISED_SHARE * expected.std(-1).mean() else None
