"""Turns tokens into text as they are made, in pieces that add up to the whole."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.strings import partial_start

Decode = Callable[[Sequence[int]], str]

# A tokenizer gives this for bytes that are not, or not yet, a whole character.
_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
# transformers' `clean_up_tokenization_spaces` removes the spaces from these, in order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BECOME_SPACED = re.compile(r" [ 'nvr]*\Z")


@dataclass(frozen=True)
class Stops:
    """Stop strings. Decoding drops special tokens, so a marker character stands for
    each.
    """

    texts: Sequence[str] = ()
    # The key is the token's id. The markers are lone surrogates, which no text
    # contains.
    marks: Mapping[int, str] = field(default_factory=dict)
    # The text of each marker's token, by the marker's code.
    spellings: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, texts: Sequence[str], special_tokens: Mapping[int, str]) -> "Stops":
        joined = "\0".join(texts)
        marked = texts
        marks = {}
        named = (n for n, token in special_tokens.items() if token in joined)
        for number, code in zip(named, range(0xD800, 0xE000), strict=False):
            marks[number] = chr(code)
            marked = [t.replace(special_tokens[number], chr(code)) for t in marked]
        # A model can also spell such a token out in ordinary tokens.
        spellings = {ord(mark): special_tokens[n] for n, mark in marks.items()}
        return cls(list(dict.fromkeys([*texts, *marked])), marks, spellings)


_NO_STOPS = Stops()


class Detokenizer:
    """Turns one sequence's tokens into text, and finds its stop strings.

    A token's text can depend on the tokens before it. So new tokens are decoded behind
    the last that gave any text, and the difference is what they add.
    """

    def __init__(
        self,
        decode: Decode,
        prompt: Sequence[int] = (),
        stops: Stops = _NO_STOPS,
        cleans_up_spaces: bool = False,
        shown: Mapping[int, str] | None = None,
    ) -> None:
        """The text continues that of `prompt`, so it may start with a space.

        `shown` has the special tokens that are to appear in the text.
        """
        self._decode = decode
        self._stops = stops.texts
        self._marks = {**(shown or {}), **stops.marks}
        self._unmark = dict.fromkeys(map(ord, stops.marks.values()))
        self._spelled_out = stops.spellings
        self._cleans_up_spaces = cleans_up_spaces
        self._context = _context_of(prompt, decode)
        self._new = list[int]()
        # Text that is held back, because what follows may change it or make it a stop.
        self._uncleaned = ""
        self._unsent = ""
        # The stop string that has ended the text, as its caller wrote it.
        self.stop_text: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self.stop_text is not None

    def has_stop(self, tokens: Sequence[int]) -> bool:
        """Whether a whole text would hold a stop string. This changes nothing."""
        text = self._decode(tokens) if self._stops else ""
        marks = "".join(self._marks.get(token, "") for token in tokens[-1:])
        return any(stop in text + marks for stop in self._stops)

    def add(self, token: int) -> str:
        """Returns the text that has become certain with this token."""
        if mark := self._marks.get(token):
            return self._until_stop(self._cleaned(mark, is_last=False), is_last=False)
        self._new.append(token)
        text = self._new_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._context = self._new
        self._new = []
        return self._until_stop(self._cleaned(text, is_last=False), is_last=False)

    def finish(self, is_cut: bool) -> str:
        """Returns the text that was held back.

        `is_cut` means that the model was not done.
        """
        if self.has_stopped:
            return ""
        text = self._new_text()
        if is_cut:
            text = text.rstrip(_BROKEN)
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
        self._uncleaned = text[end:]
        text = text[:end]
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    def _until_stop(self, text: str, is_last: bool) -> str:
        text = self._unsent + text
        matches = [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]
        if matches:
            end, start = min(matches)
            self.stop_text = text[start:end].translate(self._spelled_out)
            return text[:start].translate(self._unmark)
        starts = () if is_last else (partial_start(text, s) for s in self._stops)
        end = min(starts, default=len(text))
        self._unsent = text[end:]
        return text[:end].translate(self._unmark)


def _context_of(prompt: Sequence[int], decode: Decode) -> list[int]:
    """The fewest tokens at the end of the prompt that are whole characters."""
    for count in range(1, min(len(prompt), _MAX_CONTEXT_TOKENS) + 1):
        if (text := decode(prompt[-count:])) and _BROKEN not in text:
            return list(prompt[-count:])
    return []
