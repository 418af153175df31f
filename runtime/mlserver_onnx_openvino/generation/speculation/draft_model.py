"""Guesses tokens with a small model that has the same tokenizer."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..decoder import Decoder


class DraftModel:
    """Follows one sequence, with a cache of its own."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._cache = decoder.new_cache(1)
        # These guesses are the cache's last entries, and may have been wrong.
        self._read_guesses: list[int] = []

    def catch_up(self, tokens: Sequence[int], max_guesses: int) -> bool:
        """Reads at most one chunk of `tokens`, so that no step waits for long.

        Returns whether `guesses` may follow.
        """
        decoder = self._decoder
        known = self._cache.lengths[0] - len(self._read_guesses)
        for guess, token in zip(self._read_guesses, tokens[known:-1], strict=False):
            if guess != token:
                break
            known += 1
        self._read_guesses = []
        if known < self._cache.lengths[0]:
            self._cache.truncate([known])
        positions = decoder.layout.positions
        if positions and len(tokens) + max_guesses > positions:
            return False
        chunk = tokens[known : known + decoder.chunk_tokens]
        # Two models of a family may pad their vocabulary to different sizes.
        if max(chunk) >= decoder.layout.vocabulary:
            return False
        if known + len(chunk) == len(tokens):
            return True
        decoder.extend(self._cache, np.array([chunk]))
        return False

    def guesses(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Yields the next tokens, each with its probability. Each takes one run."""
        unread = tokens[self._cache.lengths[0] :]
        logits = self._decoder.extend(self._cache, np.array([unread]))[0, -1]
        while True:
            guess = int(logits.argmax())
            yield guess, 1 / float(np.exp(logits - logits[guess]).sum())
            logits = self._decoder.step(self._cache, [guess])[0]
            self._read_guesses.append(guess)
