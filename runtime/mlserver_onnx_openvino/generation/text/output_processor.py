"""Turns a sequence's tokens into text, reasoning, tool calls and log-probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..chat.grammars.client import Grammar
from ..chat.output_parser import OutputParser
from ..output_processor import OutputProcessor, SampledToken
from ..outputs import CompletionDelta, TokenLogprob
from ..sampler import Scores
from .detokenizer import Detokenizer


@dataclass
class Echo:
    """The prompt, as a reply repeats it. All choices for one prompt share this."""

    text: str
    tokens: Sequence[int]
    # This is None until a prefill has worked them out, and empty if none are wanted.
    logprobs: list[TokenLogprob] | None


class TextOutputProcessor(OutputProcessor):
    """`grammar` validates the finished text, and the arguments of each call."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        bytes_of: Callable[[int], bytes],
        parser: OutputParser | None,
        echo: Echo | None,
        grammar: Grammar | None,
    ) -> None:
        self._detokenizer = detokenizer
        self._bytes_of = bytes_of
        self._parser = parser
        self._echo = echo
        self._grammar = grammar
        # The answer so far, if it is to be validated.
        self._answer = CompletionDelta()

    @property
    def needs_prompt_scores(self) -> bool:
        return self._echo is not None and self._echo.logprobs is None

    def set_prompt_scores(self, scores: list[Scores]) -> None:
        assert self._echo
        first, *others = self._echo.tokens
        self._echo.logprobs = [TokenLogprob(self._bytes_of(first), None, [])]
        for token, token_scores in zip(others, scores, strict=True):
            self._echo.logprobs.append(self._logprob(token, token_scores))

    def start(self) -> CompletionDelta | None:
        echo = self._echo
        if echo is None:
            return None
        self._echo = None
        return CompletionDelta(text=echo.text, logprobs=list(echo.logprobs or ()))

    def would_stop(self, tokens: Sequence[int]) -> bool:
        return self._detokenizer.has_stop(tokens)

    def add(self, token: SampledToken) -> CompletionDelta:
        delta = super().add(token)
        if not token.is_end:
            delta.text = self._detokenizer.add(token.id)
        if token.finish_reason:
            delta.text += self._detokenizer.finish(token.finish_reason == "length")
        if self._detokenizer.has_stopped:
            delta.finish_reason = "stop"
            delta.stop_text = self._detokenizer.stop_text
        if token.scores:
            delta.logprobs.append(self._logprob(token.id, token.scores))
        if self._parser:
            _parse(self._parser, delta)
        if self._grammar:
            self._validate(self._grammar, delta)
        return delta

    def close(self) -> None:
        if self._grammar:
            self._grammar.close()

    def _validate(self, grammar: Grammar, delta: CompletionDelta) -> None:
        answer = self._answer
        answer.text += delta.text
        answer.add_calls(delta.calls)
        for call in answer.calls[len(answer.calls) - len(delta.calls) :]:
            if call.is_complete:
                grammar.validate(call.arguments, call.name)
        if delta.finish_reason == "stop":
            grammar.validate(answer.text)

    def _logprob(self, token: int, scores: Scores) -> TokenLogprob:
        top = [(self._bytes_of(other), value) for other, value in scores.top]
        return TokenLogprob(self._bytes_of(token), scores.chosen, top)


def _parse(parser: OutputParser, delta: CompletionDelta) -> None:
    """Moves any reasoning and tool calls out of the delta's text."""
    delta.text = parser.feed(delta.text, delta.finish_reason is not None, delta)
    if parser.is_reasoning:
        delta.reasoning_tokens = 1
    if parser.is_done or (parser.call_count and delta.finish_reason == "stop"):
        delta.finish_reason = "tool_calls"
