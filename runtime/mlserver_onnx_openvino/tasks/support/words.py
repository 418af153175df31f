"""Groups a text's tokens into words, so that no entity or answer is half a word.

A tokenizer's own words are not enough. SentencePiece splits only at spaces, so to it a
comma belongs to the word before, and a Japanese sentence is one word.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from ...core.tensors import Array

# Thai, Lao, Tibetan, Myanmar, Khmer, and the characters and punctuation of Chinese and
# Japanese. These scripts have no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff"
    "\uff00-\uff9f\U00020000-\U0003ffff]"
)


def word_starts(
    text: str, spans: Sequence[tuple[int, int]], word_ids: Sequence[int]
) -> Array:
    """Returns whether each token starts a word.

    `spans` and `word_ids` are the tokenizer's.
    """
    is_start: Array = np.diff(word_ids, prepend=-1) != 0
    bounds = np.flatnonzero(np.append(is_start, True))
    for index in np.flatnonzero(np.diff(bounds) > 1).tolist():
        first, after = bounds[index : index + 2].tolist()
        is_start[first + 1 : after] = _inner_starts(text, spans[first:after])
    return is_start


def _inner_starts(text: str, spans: Sequence[tuple[int, int]]) -> list[bool]:
    """Returns which tokens start a word, within what the tokenizer takes for one."""
    pieces = [text[start:end] for start, end in spans]
    is_text = [not all(map(_is_punctuation, piece)) for piece in pieces]
    with_text = [number for number, has_text in enumerate(is_text) if has_text]
    if not with_text:
        return [False] * (len(spans) - 1)
    starts = []
    for number in range(1, len(spans)):
        before = pieces[number - 1]
        if not before.strip() or spans[number][0] < spans[number - 1][1]:
            # A lone space, or a part of a character, belongs to what follows it.
            starts.append(False)
        elif not with_text[0] < number <= with_text[-1]:
            # Punctuation around a word is no part of it, unlike that in "O'Brien".
            starts.append(True)
        else:
            starts.append(bool(_UNSPACED.search(before[-1] + pieces[number][:1])))
    return starts


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] in "PZ"
