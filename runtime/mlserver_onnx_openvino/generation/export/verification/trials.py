"""Makes a decoder continue generated prompts, alone and together, to compare logits."""

import itertools
from collections.abc import Sequence

import numpy as np

from ....core.tensors import Array
from ...cache import Cache
from ...decoder import Decoder, Features, Prompt
from ...layout import CacheLayout

_STEPS = 3
# Small enough for the short prompts to take several runs.
CHUNK_TOKENS = 4
# The long prompt passes the distance at which T5 stops telling positions apart.
_SHORT_LENGTHS = (3, 9, 6)
_LONG_LENGTH = 140
_TIMED_LENGTH = 32
# Late ids are often rare or unused, and an encoder may have fewer than its decoder.
_MOST_IDS = 1000
# Rounding moves a logit by less than the sum of these shares: of the spread of the
# logits, and of the largest.
_SHARE_OF_SPREAD = 1e-3
_SHARE_OF_LARGEST = 1e-5
# Quantising the activations moves the logits by less than this share of their spread.
_QUANTISED_SHARE = 0.1


class TrialPrompts:
    """Each method returns the logits after a prompt and after each further token.

    Those tokens are fixed beforehand, so that all decoders read the same ones.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self._random = np.random.default_rng(0)
        self._has_encoder = layout.has_encoder
        self._ids = min(layout.vocabulary, _MOST_IDS)
        # An encoder of features takes long, so two inputs take turns.
        features = []
        if layout.features:
            shape = (2, *layout.features.shape)
            for values in self._random.uniform(-1, 1, shape).astype(np.float32):
                features.append(Features(values, layout.encoded_length))
        self._features = itertools.cycle(features)
        longest = min(_LONG_LENGTH, (layout.positions or _MOST_IDS) - _STEPS - 1)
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
        """Each sequence joins `delay` steps after the last, and leaves when done."""
        found: list[list[Array]] = [[] for _ in prompts]
        rows: dict[int, tuple[Cache, int]] = {}
        for step in range(_STEPS + delay * (len(prompts) - 1)):
            before = set(rows)
            for number, prompt in enumerate(prompts):
                if step == number * delay:
                    cache, logits = decoder.prefill(prompt)
                    rows[number] = (cache, 0)
                    found[number] = [logits[0]]
                elif len(found[number]) > _STEPS:
                    rows.pop(number, None)
            if set(rows) != before:
                cache, places = decoder.regroup(list(rows.values()))
                placed = sorted(zip(places, rows, strict=True))
                rows = {number: (cache, row) for row, number in placed}
            tokens = [self._following[len(found[number]) - 1] for number in rows]
            for number, row in zip(rows, decoder.step(cache, tokens), strict=True):
                found[number].append(row)
        return np.array(found, np.float32)

    def in_one_run(self, decoder: Decoder, prompt: Prompt) -> Array:
        """Only the last logits, from a run that uses no cache."""
        whole = Prompt(prompt.encoder_inputs, [*prompt.tokens, *self._following])
        return np.array(decoder.prefill(whole)[1][0], np.float32)

    def _prompt(self, length: int) -> Prompt:
        tokens = self._tokens(max(length, 1))
        if features := next(self._features, None):
            return Prompt(features, tokens)
        return Prompt(tokens, [0]) if self._has_encoder else Prompt([], tokens)

    def _tokens(self, count: int) -> list[int]:
        return [int(token) for token in self._random.integers(self._ids, size=count)]


def rounding_error(expected: Array, got: Array) -> float | None:
    """The largest difference of two sets of logits, or None if it is not rounding."""
    is_finite = np.isfinite(expected)
    if expected.shape != got.shape or not np.array_equal(is_finite, np.isfinite(got)):
        return None
    wanted = expected[is_finite].astype(float)
    found = got[is_finite]
    # A graph may rule tokens out with a huge negative logit.
    usual = wanted[np.abs(wanted) < 1e6]
    if not usual.size:
        return None
    allowed = _SHARE_OF_SPREAD * usual.std() + _SHARE_OF_LARGEST * np.abs(usual).max()
    error = float(np.abs(wanted - found).max())
    return error if error <= allowed else None


def quantisation_error(expected: Array, got: Array) -> float | None:
    """The logits' overall difference, or None if quantisation does not explain it."""
    if expected.shape != got.shape:
        return None
    # Adding a number to all of a token's logits changes nothing.
    error = float((expected - got).std(-1).mean())
    return error if error <= _QUANTISED_SHARE * expected.std(-1).mean() else None
