"""Turns tokens into text as they are made, in pieces that add up to the whole."""

import re
from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

# What a tokenizer gives for bytes that are not, or not yet, a whole character.
_BROKEN = "\ufffd"
_LONGEST_CONTEXT = 8
# transformers' `clean_up_tokenization_spaces` removes the spaces from these, in order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BECOME_SPACED = re.compile(r" [ 'nvr]*\Z")


class Detokenizer:
    """The `TextStream` of one sequence.

    A token's text can depend on the tokens before it. So new tokens are decoded behind
    the last that gave any text, and the difference is what they add.
    """

    def __init__(
        self,
        decode: Decode,
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        cleans_up_spaces: bool = False,
    ) -> None:
        """The text continues that of `prompt`, so it may start with a space."""
        self._decode, self._stops = decode, stops
        self._cleans_up_spaces = cleans_up_spaces
        self._context, self._new = _context_of(prompt, decode), list[int]()
        # Text that is held back, because what follows may change it or make it a stop.
        self._uncleaned = self._unsent = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._new.append(token)
        text = self._new_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._context, self._new = self._new, []
        return self._until_stop(self._cleaned(text, is_last=False), is_last=False)

    def finish(self, is_cut: bool) -> str:
        if self.has_stopped:
            return ""
        text = self._new_text().rstrip(_BROKEN * is_cut)
        return self._until_stop(self._cleaned(text, is_last=True), is_last=True)

    def _new_text(self) -> str:
        known = len(self._decode(self._context))
        return self._decode([*self._context, *self._new])[known:]

    def _cleaned(self, text: str, is_last: bool) -> str:
        if not self._cleans_up_spaces:
            return text
        text = self._uncleaned + text
        unsure = None if is_last else _MAY_BECOME_SPACED.search(text)
        end = unsure.start() if unsure else len(text)
        text, self._uncleaned = text[:end], text[end:]
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    def _until_stop(self, text: str, is_last: bool) -> str:
        text = self._unsent + text
        found = [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            self.has_stopped = True
            return text[: min(found)[1]]
        starts = () if is_last else (_partial_start(text, s) for s in self._stops)
        end = min(starts, default=len(text))
        self._unsent = text[end:]
        return text[:end]


def _context_of(prompt: Sequence[int], decode: Decode) -> list[int]:
    """The fewest tokens at the end of the prompt that are whole characters."""
    for count in range(1, min(len(prompt), _LONGEST_CONTEXT) + 1):
        if (text := decode(prompt[-count:])) and _BROKEN not in text:
            return list(prompt[-count:])
    return []


def _partial_start(text: str, stop: str) -> int:
    """Where the text's end could be the start of `stop`, or else the text's length."""
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
