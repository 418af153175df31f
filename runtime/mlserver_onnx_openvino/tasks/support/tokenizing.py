"""Answers `/tokenize` and `/detokenize` with a task's own tokenizer."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...core.errors import InvalidRequest, TextTooLong
from ...core.long_texts import most_characters
from ...core.requests import ChatRequest, TokenizeRequest
from ...core.tensors import Tensors

if TYPE_CHECKING:
    from ...config.hub.tokenizer import TokenizerSetup


def tokenized(
    body: TokenizeRequest,
    setup: "TokenizerSetup",
    max_length: int,
    chat_ids: Callable[[ChatRequest, bool], list[int]] | None = None,
) -> Tensors:
    """A text may pass the model's length, as counting is what callers come for."""
    source = body.source
    vocabulary = setup.vocabulary
    longest = most_characters(max_length)
    if isinstance(source, ChatRequest):
        if chat_ids is None:
            raise InvalidRequest("the model cannot chat: send `prompt`")
        ids = chat_ids(source, body.is_framed)
    elif len(source) > longest:
        raise TextTooLong(f"expected at most {longest} characters or tokens")
    elif isinstance(source, str):
        before, after = setup.frame if body.is_framed else ([], [])
        ids = [*before, *vocabulary.encode([source])[0], *after]
    else:
        for token in source:
            if not (0 <= token < 2**31 and vocabulary.piece(token)):
                raise InvalidRequest(
                    f"the model's tokenizer has no token {token!r:.20}"
                )
        text = vocabulary.decode(source, shows_special=True)
        return {"text": np.array([text.encode()], object)}
    pieces = [vocabulary.piece(token).encode() for token in ids]
    return {"tokens": np.array(ids, np.int64), "pieces": np.array(pieces, object)}
