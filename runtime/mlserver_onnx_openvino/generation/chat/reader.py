"""Reads a text that is still being written.

A parser is a generator here. It yields whenever it needs more text, so that it can be
written as if the whole text were there.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ...core.strings import partial_start

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Write = Callable[[str], object]
_SPACE = re.compile(r"\s")


class Reader:
    """`at` is the position in `text`. A parser may move it back, to read again."""

    def __init__(self, text: str = "", has_ended: bool = False) -> None:
        self.text = text
        self.has_ended = has_ended
        self.at = 0

    def peek(self) -> Reading[str]:
        """Returns the next character, or nothing at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, expected: str) -> Reading[bool]:
        """Moves past `expected`, if that comes next."""
        while (ahead := self.text[self.at : self.at + len(expected)]) != expected:
            if self.has_ended or not expected.startswith(ahead):
                return False
            yield
        self.at += len(expected)
        return True

    def take_while(self, character: re.Pattern[str]) -> Reading[str]:
        start = self.at
        while character.match((yield from self.peek())):
            self.at += 1
        return self.text[start : self.at]

    def skip_space(self) -> Reading[str]:
        return self.take_while(_SPACE)

    def copy_until(
        self, mark: str, write: Write, trim: Callable[[str], str] | None = None
    ) -> Reading[bool]:
        """Writes the text up to `mark` as it comes, and returns whether that came.

        `trim` may remove white space from the end of the text.
        """
        while True:
            text, found, _ = self.text[self.at :].partition(mark)
            if found or self.has_ended:
                write(trim(text) if trim else text)
                self.at += len(text) + len(found)
                return bool(found)
            text = text[: partial_start(text, mark)]
            if trim:
                text = text.rstrip()
            write(text)
            self.at += len(text)
            yield

    def copy_rest(self, write: Write) -> Reading[None]:
        while (yield from self.peek()):
            write(self.text[self.at :])
            self.at = len(self.text)
