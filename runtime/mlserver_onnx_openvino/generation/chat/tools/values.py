"""Reads a value as a model writes it, and writes it as JSON while it grows.

It takes JSON, Python's literals, bare keys, and control characters within strings.
"""

import json
import re

from ..reader import Reader, Reading, Write

_WORD = re.compile(r"[\w.+-]")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_CONSTANTS = {
    **{word: word for word in ("true", "false", "null")},
    **{"True": "true", "False": "false", "None": "null"},
}
_ESCAPES = frozenset('"\\/bfnrt')
_HEX_DIGIT = re.compile(r"[0-9a-fA-F]")
# A caller sends the arguments back, and a request's JSON may be no deeper.
_MAX_DEPTH = 48


class Malformed(Exception):
    """The text is not what the parser expects."""


def escaped(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """Its methods raise `Malformed`. `quote` is a further mark around strings."""

    def __init__(self, reader: Reader, write: Write, quote: str = "") -> None:
        self._reader = reader
        self._write = write
        self._quote = quote

    def value(self, depth: int = 0) -> Reading[None]:
        reader = self._reader
        if depth > _MAX_DEPTH:
            raise Malformed
        yield from reader.skip_space()
        if (yield from self._string()):
            return
        first = yield from reader.peek()
        if first == "{":
            yield from self.members("{}", ":", depth)
        elif first in ("[", "("):
            yield from self._elements("]" if first == "[" else ")", depth)
        else:
            word = yield from reader.take_while(_WORD)
            if not (word in _CONSTANTS or _NUMBER.fullmatch(word)):
                raise Malformed
            self._write(_CONSTANTS.get(word, word))

    def members(self, brackets: str, assignment: str, depth: int = 0) -> Reading[None]:
        """Reads an object."""
        yield from self.expect(brackets[0])
        self._write("{")
        is_first = True
        while (yield from self.has_next(brackets[1], is_first)):
            if not is_first:
                self._write(", ")
            is_first = False
            yield from self.key()
            yield from self.expect(assignment)
            self._write(": ")
            yield from self.value(depth + 1)
        self._write("}")

    def key(self) -> Reading[None]:
        if not (yield from self._string()):
            word = yield from self._reader.take_while(_WORD)
            if not word:
                raise Malformed
            self._write(f'"{word}"')

    def expect(self, sign: str) -> Reading[None]:
        yield from self._reader.skip_space()
        if not (yield from self._reader.take(sign)):
            raise Malformed

    def has_next(self, closing: str, is_first: bool) -> Reading[bool]:
        """Moves past the comma before an element, or past the closing bracket."""
        reader = self._reader
        yield from reader.skip_space()
        if not is_first and (yield from reader.peek()) != closing:
            yield from self.expect(",")
            yield from reader.skip_space()
        return not (yield from reader.take(closing))

    def _elements(self, closing: str, depth: int) -> Reading[None]:
        self._reader.at += 1
        self._write("[")
        is_first = True
        while (yield from self.has_next(closing, is_first)):
            if not is_first:
                self._write(", ")
            is_first = False
            yield from self.value(depth + 1)
        self._write("]")

    def _string(self) -> Reading[bool]:
        """Reads a string, if one comes next."""
        reader = self._reader
        if self._quote and (yield from reader.take(self._quote)):
            self._write('"')
            if not (yield from reader.copy_until(self._quote, self._write_text)):
                raise Malformed
            self._write('"')
            return True
        quote = yield from reader.peek()
        if quote not in ('"', "'"):
            return False
        reader.at += 1
        self._write('"')
        while (character := (yield from self._character())) != quote:
            if character == "\\":
                self._write((yield from self._escape()))
            else:
                self._write_text(character)
        self._write('"')
        return True

    def _escape(self) -> Reading[str]:
        letter = yield from self._character()
        if letter == "'":
            return letter
        if letter in _ESCAPES:
            return f"\\{letter}"
        if letter != "u":
            raise Malformed
        digits = ""
        for _ in range(4):
            digits += yield from self._character()
            if not _HEX_DIGIT.match(digits[-1]):
                raise Malformed
        return f"\\u{digits}"

    def _character(self) -> Reading[str]:
        character = yield from self._reader.peek()
        if not character:
            raise Malformed
        self._reader.at += 1
        return character

    def _write_text(self, text: str) -> None:
        self._write(escaped(text))


def as_json(text: str) -> str | None:
    """Returns a whole text as JSON, if it is one value."""
    reader = Reader(text.strip(), has_ended=True)
    written: list[str] = []
    try:
        next(ValueReader(reader, written.append).value(), None)
    except Malformed:
        return None
    return "".join(written) if reader.at == len(reader.text) else None
