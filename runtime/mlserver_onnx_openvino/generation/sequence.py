"""One text on its way: its tokens so far, and the choice of the next."""

import time
from collections import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..core.details import Details, TokenLogprob
from ..core.errors import InvalidRequest
from ..core.tensors import Array
from .beams import BeamSearch
from .cache import Cache
from .decoder import Prefill, Prompt
from .detokenizer import Detokenizer
from .logits_processors import Sampling
from .output_parser import OutputParser
from .prefix_cache import BLOCK_TOKENS, extend_keys
from .sampler import Sampler, Scores, scores_of

if TYPE_CHECKING:
    from .grammars.client import Grammar
    from .jobs import GenerationJob


@dataclass
class Echo:
    """The prompt, as a reply repeats it. All choices for one prompt share this."""

    text: str
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True)
class SequenceSpec:
    """What to generate. All choices for one prompt have the same `Prompt` object."""

    prompt: Prompt
    sampling: Sampling
    text: Detokenizer
    bytes_of: abc.Callable[[int], bytes]
    # Sequences share entries of the prefix cache only if this is equal.
    cache_scope: bytes = b""
    parser: OutputParser | None = None
    echo: Echo | None = None
    # It validates the finished text and each call. All of a request's specs share it.
    grammar: "Grammar | None" = None


class TokenOutput(NamedTuple):
    """One generated token, and all that became certain with it."""

    # None for what comes before the first token.
    id: int | None
    text: str
    finish_reason: str | None
    details: Details | None = None


class Sequence:
    """It has `prefill` or `cache` while it has a place."""

    prefill: abc.Iterator[Prefill] | None = None
    cache: Cache | None = None
    _search: BeamSearch | None = None
    # It was in a batch that failed, and may have been the cause.
    runs_alone = False
    is_finished = False
    was_preempted = False
    # It was admitted before a sequence that had waited longer, and did not fit.
    has_overtaken = False
    # Its last prefill took nothing from the prefix cache.
    is_exact = True

    def __init__(self, job: "GenerationJob", index: int, spec: SequenceSpec) -> None:
        self.job = job
        self._index = index
        self.spec = spec
        self.output_ids: list[int] = []
        self._sampler: Sampler | None = None
        self._last_token_at = job.received_at
        self._echo = spec.echo
        self._block_keys: list[bytes] = []
        # The text so far, if it is to be validated.
        self._content: list[str] = []
        self.restart()

    def restart(self) -> None:
        """Drops its cache. A beam search has sent nothing yet, and starts again."""
        self.cache = None
        self.prefill = None
        self._search = None
        # Its rows in `cache`, one for each beam, and the token that each reads next.
        # Two may be the same row until the cache is regrouped.
        self.rows = [0]
        self.next_ids = self.output_ids[-1:]

    @property
    def length(self) -> int:
        """How many tokens its cache holds after its next step."""
        made = self._search.running[0].ids if self._search else self.output_ids
        return len(self.spec.prompt.tokens) + len(made)

    @property
    def source_length(self) -> int:
        return len(self.spec.prompt.encoder_inputs)

    @property
    def needs_all_logits(self) -> bool:
        is_wanted = self.spec.sampling.top_logprobs is not None
        return bool(is_wanted and self._echo and self._echo.logprobs is None)

    def block_keys(self) -> list[bytes]:
        """Those of the prefix cache, for the prompt and the tokens made so far."""
        prompt = self.spec.prompt.tokens
        made = self.output_ids
        if len(self._block_keys) < (len(prompt) + len(made)) // BLOCK_TOKENS:
            extend_keys(self._block_keys, [*prompt, *made], self.spec.cache_scope)
        return self._block_keys

    def note_cached(self, count: int) -> None:
        """Only its first prefill is the caller's gain. A later one repeats our work."""
        self.is_exact = False
        if not (self.output_ids or self.was_preempted or self.spec.sampling.choice):
            self.job.cached_tokens += count

    def scoring(self, runs: abc.Iterator[Prefill]) -> abc.Iterator[Prefill]:
        """Notes the prompt's log-probabilities, and keeps no run's logits."""
        tokens = self.spec.prompt.tokens
        top = self.spec.sampling.top_logprobs or 0
        found = [TokenLogprob(self.spec.bytes_of(tokens[0]), None, [])]
        for read, cache, logits in runs:
            if logits is None or len(logits) != read:
                raise InvalidRequest("the model's graph gives no logits for a prompt")
            for row, token in zip(logits, tokens[len(found) :], strict=False):
                found.append(self._logprob(token, scores_of(row, token, top)))
            if cache and self._echo:
                self._echo.logprobs = found
            yield Prefill(read, cache, logits[-1:].copy())

    def advance(self, logits: Array, margin: float) -> bool:
        """Takes a row for each of `rows`. False if the logits are too close to call."""
        spec = self.spec
        sampling = self.spec.sampling
        if echo := self._echo:
            self._echo = None
            self.is_finished = not sampling.max_tokens
            details = Details(logprobs=list(echo.logprobs or ()))
            reason = "length" if self.is_finished else None
            self.job.note(self._index, TokenOutput(None, echo.text, reason, details))
            if self.is_finished:
                return True
        if sampling.beams > 1:
            self._search_on(logits)
            return True
        self._sampler = self._sampler or Sampler(sampling, spec.prompt.tokens)
        if (token := self._sampler.choose(logits[0], margin)) is None:
            return False
        self._sampler.append(token)
        self.next_ids = [token]
        top = sampling.top_logprobs
        self._emit(token, None if top is None else scores_of(logits[0], token, top))
        return True

    def _search_on(self, logits: Array) -> None:
        spec = self.spec
        search = self._search = self._search or BeamSearch(
            spec.sampling, spec.prompt.tokens, spec.text.has_stop
        )
        if (best := search.advance(logits)) is None:
            self.rows = [self.rows[beam.parent] for beam in search.running]
            self.next_ids = [beam.ids[-1] for beam in search.running]
            return
        # No row need hold the winner's entries, so none may reach the prefix cache.
        self.restart()
        for index, token in enumerate(best.ids):
            if not self.is_finished:
                scores = best.scores[index] if best.scores else None
                self._emit(token, scores, is_last=index + 1 == len(best.ids))

    def _emit(self, token: int, scores: Scores | None, is_last: bool = False) -> None:
        sampling = self.spec.sampling
        stream = self.spec.text
        parser = self.spec.parser
        self._note_time()
        self.output_ids.append(token)
        is_end = token in sampling.end_tokens
        is_cut = len(self.output_ids) == sampling.max_tokens and (
            not is_end or sampling.forced_last is not None
        )
        text = "" if is_end else stream.add(token)
        if is_end or is_cut or is_last:
            text += stream.finish(is_cut)
        has_stopped = stream.has_stopped or ((is_end or is_last) and not is_cut)
        reason = "stop" if has_stopped else "length" if is_cut else None
        details = Details() if scores or parser else None
        if details is not None and scores:
            details.logprobs.append(self._logprob(token, scores))
        if details is not None and parser:
            text = parser.feed(text, reason is not None, details)
            self.job.reasoning_tokens += parser.is_reasoning
            if parser.is_done or (parser.call_count and reason == "stop"):
                reason = "tool_calls"
        self._validate(text, reason, details)
        self.is_finished = reason is not None
        self.job.note(self._index, TokenOutput(token, text, reason, details))

    def _validate(self, text: str, reason: str | None, details: Details | None) -> None:
        grammar = self.spec.grammar
        if grammar is None:
            return
        for call in details.calls if details else ():
            grammar.validate(call.arguments, call.name)
        self._content.append(text)
        if reason == "stop":
            grammar.validate("".join(self._content))

    def _logprob(self, token: int, scores: Scores) -> TokenLogprob:
        bytes_of = self.spec.bytes_of
        top = [(bytes_of(other), value) for other, value in scores.top]
        return TokenLogprob(bytes_of(token), scores.own, top)

    def _note_time(self) -> None:
        progress = self.job.pending.progress
        now = time.monotonic()
        times = progress.token_gaps if self.output_ids else progress.first_token_seconds
        times.append(now - self._last_token_at)
        self._last_token_at = now
