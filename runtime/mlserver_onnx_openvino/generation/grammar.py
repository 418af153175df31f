"""Constrained decoding: llguidance says which tokens a grammar allows next."""

import functools
import re
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ..config.hub.tokenizer import FastVocabulary, Vocabulary
from ..core.errors import InvalidRequest
from ..core.tensors import Array
from .logits_processors import Constraint, LogitsProcessor

_GRAMMARS_KEPT = 32
# The library's errors go on with an excerpt of our grammar, which callers never saw.
_EXCERPT = re.compile(r"^at \d+\(\d+\): |\n.*", re.DOTALL)
# By a word of the library's message, where that would not help a caller.
_CAUSES = {
    "coerce_one_of": "the alternatives of a oneOf may overlap: use anyOf",
    "NoExtensionBias": "no text fits it",
}


class GrammarCompiler:
    """For one thread. The library's own limits bound each compilation and each mask."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """This holds the GIL for up to a second. `size` is that of the logits."""
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)
        self._tokens: LLTokenizer | str = "it has no tokenizer.json"
        if isinstance(vocabulary, FastVocabulary):
            self._id_of, source = vocabulary.tokenizer.token_to_id, vocabulary.tokenizer
            try:
                self._tokens = LLTokenizer(source.to_str(), max(size, vocabulary.size))
            except ValueError as error:
                self._tokens = f"its tokenizer cannot spell every text ({error!s:.100})"

    def special_id(self, text: str) -> int | None:
        tokens, token = self._usable_tokens(), self._id_of(text)
        return token if token is not None and tokens.is_special_token(token) else None

    def constraint(self, grammar: str) -> Constraint:
        return functools.partial(_follow, self._compiled(grammar).deep_copy())

    def _usable_tokens(self) -> LLTokenizer:
        if isinstance(self._tokens, str):
            raise InvalidRequest(
                f"the model cannot keep to a schema, as {self._tokens}"
            )
        return self._tokens

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._usable_tokens(), grammar, log_level=0)
        matcher.compute_logit_bias()
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            cause = _EXCERPT.sub("", problem)
            cause = next((ours for own, ours in _CAUSES.items() if own in cause), cause)
            raise InvalidRequest(f"the schema cannot be enforced: {cause:.300}")
        return matcher


def _follow(
    compiled: LLMatcher, start: int, end_tokens: Collection[int]
) -> LogitsProcessor:
    matcher, known = compiled.deep_copy(), start

    def process(tokens: Sequence[int], scores: Array) -> None:
        nonlocal known
        if len(tokens) < start:
            return
        matcher.consume_tokens(list(tokens[known:]))
        known = len(tokens)
        mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        if matcher.is_error():
            cause = _EXCERPT.sub("", matcher.get_error())
            raise InvalidRequest(f"the schema is too complex to follow: {cause:.300}")
        is_banned = mask == 0
        # The library knows only one end token, which need not be among the request's.
        if matcher.is_stopped():
            is_banned[:] = True
        is_banned[list(end_tokens)] = not matcher.is_accepting()
        np.putmask(scores, is_banned, -np.inf)

    return process
