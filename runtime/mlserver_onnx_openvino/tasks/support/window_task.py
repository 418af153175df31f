"""The base of the tasks that read a text of any length, in overlapping windows."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from ...core.errors import InvalidRequest, LoadError, TextTooLong
from ...core.strings import decoded
from ...core.tensors import Array, Tensors
from ...scheduling.tokens import Text
from ..base import TaskModel
from .text_task import MAX_TEXTS, LengthOptions, TextTask
from .words import word_starts

# In all texts of one request. Their tokens take about 30 bytes for each.
MAX_CHARACTERS = 1_000_000
_DEFAULT_STRIDE = 128
_MIN_WINDOW_TOKENS = 12


class WindowOptions(LengthOptions):
    # How many tokens two windows share.
    stride: NonNegativeInt | None = None


class Document(NamedTuple):
    """One of a request's texts. The arrays have a row for each of its tokens."""

    number: int
    text: str
    ids: list[int]
    # These have the start and the end, in characters, of each token and of its word.
    spans: Array
    word_spans: Array
    starts_word: Array

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Trims the space that some tokenizers count as part of the next word."""
        part = self.text[start:end]
        return (end - len(part.lstrip()), end) if part.strip() else (start, end)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Window(Text):
    document: Document
    # `part` selects the window's tokens in the document, and `place` in the window.
    part: slice
    place: slice


class Scored(NamedTuple):
    window: Window
    # A row for each of its tokens, the special ones too.
    logits: Array


class WindowTask(TextTask):
    """Its items are `Window`s, and their results are `Scored`."""

    def __init__(self, options: WindowOptions, model: TaskModel) -> None:
        super().__init__(options, model)
        self._tokenizer = getattr(self.tokens.setup.vocabulary, "tokenizer", None)
        if self._tokenizer is None:
            raise LoadError(f"{self.name} needs the offsets of a tokenizer.json")
        self._chosen_stride = options.stride
        self.length = self.tokens.max_length
        if self.length < _MIN_WINDOW_TOKENS:
            raise LoadError(f"a max_length of {self.length} is too short for windows")

    @abc.abstractmethod
    def logits_of(self, outputs: Tensors) -> Array:
        """Returns the logits, with axes for the texts, their tokens and the classes."""

    def split(self, outputs: Tensors, items: Sequence[Window]) -> list[Scored]:
        rows = zip(items, self.logits_of(outputs), strict=False)
        return [Scored(w, row[: len(w.ids)].astype(np.float32)) for w, row in rows]

    def numbers_of(self, result: Scored) -> Array:
        return result.logits

    def texts_of(self, array: Array, name: str) -> Sequence[str]:
        if not 1 <= len(array) <= MAX_TEXTS:
            raise InvalidRequest(
                f"input {name!r}: expected 1 to {MAX_TEXTS} texts, got {len(array)}"
            )
        # A character has at most four bytes, so most that are too long are not decoded.
        if sum(map(len, array)) <= 4 * MAX_CHARACTERS:
            texts = decoded(array, name)
            if sum(map(len, texts)) <= MAX_CHARACTERS:
                return texts
        raise TextTooLong(
            f"input {name!r}: its texts are over the limit of {MAX_CHARACTERS} "
            "characters: send them in several requests"
        )

    def read(self, number: int, text: str) -> Document:
        assert self._tokenizer
        # Unlike `encode`, this releases the GIL.
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        is_start = word_starts(text, encoding.offsets, encoding.word_ids)
        words = is_start.cumsum()
        first, after = (
            np.searchsorted(words, words, side) for side in ("left", "right")
        )
        word_spans = np.stack([spans[first, 0], spans[after - 1, 1]], 1)
        return Document(number, text, encoding.ids, spans, word_spans, is_start)

    def windows(self, document: Document, *before: Sequence[int]) -> Iterator[Window]:
        """Yields overlapping windows, as transformers does.

        `before` is any first text.
        """
        lengths = [len(part) for part in before]
        room = self.length - self.tokens.special_count(len(before) + 1) - sum(lengths)
        usual = min(_DEFAULT_STRIDE, self.length // 2)
        stride = usual if self._chosen_stride is None else self._chosen_stride
        # With more than this, a short text could take any number of windows.
        stride = min(stride, room * 3 // 4)
        first = self.tokens.offsets([*lengths, 0])[-1]
        for start in range(0, max(len(document.ids) - stride, 1), room - stride):
            ids = document.ids[start : start + room]
            text = self.tokens.assemble([*before, ids])
            yield Window(
                text.ids,
                text.types,
                document=document,
                part=slice(start, start + len(ids)),
                place=slice(first, first + len(ids)),
            )
