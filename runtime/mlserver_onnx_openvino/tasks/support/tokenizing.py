"""Answers `/tokenize` and `/detokenize` with a task's own tokenizer."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...core.errors import InvalidRequest, TextTooLong
from ...core.long_texts import max_characters_for
from ...generation.chat.requests import ChatRequest
from ..requests import Tokenization, TokenizeRequest

if TYPE_CHECKING:
    from ...config.hub.tokenizer import TokenizerSetup


def tokenized(
    body: TokenizeRequest,
    setup: "TokenizerSetup",
    max_length: int,
    chat_ids: Callable[[ChatRequest, bool], list[int]] | None = None,
) -> Tokenization:
    """Tokenises or detokenises.

    A text may exceed the model's length, as callers come to count.
    """
    source = body.source
    vocabulary = setup.vocabulary
    longest = max_characters_for(max_length)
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
        return Tokenization(text=vocabulary.decode(source, shows_special=True))
    return Tokenization(ids, [vocabulary.piece(token) for token in ids])
