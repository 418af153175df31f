"""Finds the times of words from Whisper's cross-attention, as transformers does."""

import re
import string
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...core.tensors import Array

# These languages have no spaces, so each token counts as a word.
_UNSPACED = frozenset({"zh", "ja", "th", "lo", "my", "yue"})
# A token that is only such punctuation belongs to the word after it, or before it.
_OPENING = "\"'\u201c\xa1\xbf([{-"
_CLOSING = "\"'.\u3002,\uff0c!\uff01?\uff1f:\uff1a\u201d)]}\u3001"
# The start of a character of UTF-8 whose last byte is still to come.
_UNFINISHED = re.compile(
    rb"([\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2})\Z"
)


def token_frames(attention: Array, filter_width: int) -> Array:
    """Returns the frame at which the model turns to each token.

    The axes of `attention` are the heads, the tokens and the frames of the audio.
    """
    costs = np.zeros(attention.shape[1:], attention.dtype)
    # One head at a time stays within the CPU's cache.
    for head in attention:
        deviation = head.std(axis=0)
        scores = head - head.mean(axis=0)
        np.divide(scores, deviation, out=scores, where=deviation > 0)
        costs -= _median_filtered(scores, filter_width)
    return _warped(costs)


def _median_filtered(values: Array, width: int) -> Array:
    half = width // 2
    if values.shape[-1] <= half:
        return values
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    windows = sliding_window_view(padded, 2 * half + 1, axis=-1)
    # Whole rows are sorted at once, as far as the middle one.
    rows = list(np.moveaxis(windows, -1, 0))
    for _ in range(half + 1):
        largest = rows.pop()
        for index, row in enumerate(rows):
            rows[index] = np.minimum(row, largest)
            largest = np.maximum(row, largest)
    return np.asarray(largest)


def _warped(costs: Array) -> Array:
    """Dynamic time warping. Returns where the cheapest path enters each row.

    A path goes right, down or both, from the first corner to the last. Along a row, its
    cost is a difference of running sums, so a whole row is worked out at once.
    """
    sums = costs.cumsum(axis=1, dtype=np.float64)
    # The cost of reaching each cell from the row above, less that of the cells before.
    entries = np.full_like(sums, np.inf)
    entries[0, 0] = 0
    totals = np.empty_like(sums)
    totals[0] = sums[0]
    for row in range(1, len(costs)):
        above = totals[row - 1]
        entries[row, 0] = above[0]
        entries[row, 1:] = np.minimum(above[1:], above[:-1]) - sums[row, :-1]
        totals[row] = sums[row] + np.minimum.accumulate(entries[row])
    frames = np.zeros(len(costs), np.int64)
    column = costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        column = int(entries[row, : column + 1].argmin())
        frames[row] = column
        if column and totals[row - 1, column - 1] < totals[row - 1, column]:
            column -= 1
    return frames


def split_words(
    tokens: Sequence[int], bytes_of: Callable[[int], bytes], language: str
) -> list[tuple[str, int]]:
    """Returns each word with its punctuation, and its number of tokens."""
    words: list[tuple[str, int]] = []
    for text, count in _whole_characters(tokens, bytes_of):
        starts_word = text.startswith(" ") or text.strip() in string.punctuation
        if words and not (starts_word or language in _UNSPACED):
            _extend(words, text, count)
        else:
            words.append((text, count))
    merged: list[tuple[str, int]] = []
    is_open = False
    for text, count in words:
        if is_open or (merged and text in _CLOSING):
            _extend(merged, text, count)
        else:
            merged.append((text, count))
        is_open = text.startswith(" ") and text.strip() in _OPENING
    return merged


def _extend(words: list[tuple[str, int]], text: str, count: int) -> None:
    start, start_count = words.pop()
    words.append((start + text, start_count + count))


def _whole_characters(
    tokens: Sequence[int], bytes_of: Callable[[int], bytes]
) -> Iterator[tuple[str, int]]:
    """Joins the tokens that share a character."""
    data = b""
    count = 0
    for number, token in enumerate(tokens, 1):
        data += bytes_of(token)
        count += 1
        if number == len(tokens) or not _UNFINISHED.search(data):
            yield data.decode(errors="replace"), count
            data = b""
            count = 0
