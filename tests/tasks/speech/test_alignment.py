"""The times of tokens, beside the plain form of each algorithm, and words."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from mlserver_onnx_openvino.tasks.speech.alignment import split_words, token_frames


def plain_costs(attention, width):
    centred = attention - attention.mean(1, keepdims=True)
    scores = centred / attention.std(1, keepdims=True)
    padded = np.pad(scores, ((0, 0), (0, 0), (width // 2,) * 2), "reflect")
    return -np.median(sliding_window_view(padded, width, 2), 3).mean(0)


def cheapest(costs, entries=None):
    """The cost of the best path, or of the best that enters each row at `entries`."""
    best = {(0, 0): costs[0, 0]}
    for row, column in list(np.ndindex(costs.shape))[1:]:
        before = [(row, column - 1)]
        if entries is None or entries[row] == column:
            before += [(row - 1, column), (row - 1, column - 1)]
        best[row, column] = costs[row, column] + min(
            best.get(c, np.inf) for c in before
        )
    return best[row, column]


@given(
    st.integers(3, 9),
    st.integers(4, 30),
    st.sampled_from([1, 3, 7]),
    st.integers(0, 999),
)
def test_it_finds_the_cheapest_path(tokens, frames, width, seed):
    attention = np.random.default_rng(seed).random((2, tokens, frames))
    costs = plain_costs(attention, width)
    entries = token_frames(attention, width)
    assert cheapest(costs, entries) == pytest.approx(cheapest(costs))


def test_one_token_or_one_frame_is_no_fault():
    assert token_frames(np.ones((2, 1, 9)), 7).tolist() == [0]
    assert token_frames(np.ones((2, 3, 1)), 7).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("tokens", "language", "words"),
    [
        (
            ' He| said|,| "|it|\'s| 3|.|5|."',
            "en",
            [" He", " said,", " \"it's", " 3", '.5."'],
        ),
        (" A| well|-|known| cat|!", "en", [" A", " well", "-known", " cat!"]),
        ("東|京|。|はい", "ja", ["東", "京。", "はい"]),
    ],
)
def test_tokens_are_joined_into_words(tokens, language, words):
    pieces = [token.encode() for token in tokens.split("|")]
    found = split_words(range(len(pieces)), pieces.__getitem__, language)
    assert [text for text, _ in found] == words


@given(st.text(" a.(é日🙂", max_size=12), st.sampled_from(["en", "zh"]))
def test_words_cover_the_text_and_split_no_character(text, language):
    words = split_words(text.encode(), lambda byte: bytes([byte]), language)
    assert "".join(word for word, _ in words) == text
    assert all(len(word.encode()) == count for word, count in words)
