"""Guesses that a text goes on as it did where its last tokens occurred before."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

_MAX_MATCH = 16


class Match(NamedTuple):
    # How many of the text's last tokens have occurred before, and what followed them.
    length: int
    continuation: list[int]


class PromptLookup:
    """Follows one sequence, with its prompt and its answer.

    It keeps each token as a character, as Python searches a string quickly.
    """

    def __init__(self) -> None:
        self._text = ""

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += "".join(chr(token % (sys.maxunicode + 1)) for token in tokens)

    def longest_match(self, max_tokens: int) -> Match:
        """Of equally long matches, it takes the latest."""
        text = self._text
        length = 0
        end = len(text) - 1
        while length < _MAX_MATCH:
            start = text.rfind(text[-length - 1 :], 0, end)
            if start < 0 or not text:
                break
            length += 1
            end = start + length
        if not length:
            return Match(0, [])
        return Match(length, list(map(ord, text[end : end + max_tokens])))
