"""One sequence in the engine: its tokens so far, and the choice of the next ones."""

import enum
import time

import numpy as np

from ..core.tensors import Array
from .beams import BeamSearch
from .cache import Cache
from .jobs import GenerationJob
from .output_processor import SampledToken
from .outputs import CompletionDelta, FinishReason
from .prefix_cache import BLOCK_TOKENS, extend_keys
from .sampler import Sampler, Scores, scores_of


class Status(enum.Enum):
    # It has not had a slot yet.
    WAITING = enum.auto()
    # It has lost its slot and its cache, and waits for another.
    PREEMPTED = enum.auto()
    # Its cache is being filled, with its prompt and any tokens that it has already.
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    FINISHED = enum.auto()


class Sequence:
    """The state of one `SequenceSpec`. Only the engine's thread uses it."""

    def __init__(self, job: GenerationJob, index: int) -> None:
        self.job = job
        self._index = index
        self.spec = job.specs[index]
        self.status = Status.WAITING
        self.output_ids: list[int] = []
        self.prefill_count = 0
        self._sampler: Sampler | None = None
        self._last_token_at = job.received_at
        self._block_keys: list[bytes] = []
        self.drop_cache()

    def drop_cache(self) -> None:
        """A beam search has sent nothing yet, so it starts again."""
        self.cache: Cache | None = None
        # Its rows in `cache`, one for each beam, and the token that each reads next.
        # Two beams may share a row until the cache is regrouped.
        self.rows = [0]
        self.next_ids = self.output_ids[-1:]
        # How many entries of its cache came from the prefix cache.
        self.cached_tokens = 0
        # A prefill collects these, if the output processor needs them.
        self.prompt_scores: list[Scores] | None = None
        self._search: BeamSearch | None = None

    @property
    def tokens(self) -> list[int]:
        return [*self.spec.prompt.tokens, *self.output_ids]

    def tokens_from(self, start: int) -> list[int]:
        prompt = self.spec.prompt.tokens
        return [*prompt[start:], *self.output_ids[max(start - len(prompt), 0) :]]

    @property
    def length(self) -> int:
        """How many entries its cache has, once it has read all of its tokens."""
        generated = self._search.running[0].ids if self._search else self.output_ids
        return len(self.spec.prompt.tokens) + len(generated)

    @property
    def cache_length(self) -> int:
        return self.cache.lengths[self.rows[0]] if self.cache else 0

    @property
    def source_length(self) -> int:
        return len(self.spec.prompt.encoder_inputs)

    def block_keys(self) -> list[bytes]:
        """The prefix cache's keys, for the prompt and the tokens generated so far."""
        count = len(self.spec.prompt.tokens) + len(self.output_ids)
        if len(self._block_keys) < count // BLOCK_TOKENS:
            extend_keys(self._block_keys, self.tokens, self.spec.cache_scope)
        return self._block_keys

    def forget_wrong_guesses(self) -> None:
        """Leaves the cache with all tokens but the last, which the next step reads."""
        if self.cache and self.cache_length >= self.length:
            lengths = list(self.cache.lengths)
            lengths[self.rows[0]] = self.length - 1
            self.cache.truncate(lengths)

    def count_cached(self, count: int) -> None:
        self.cached_tokens += count
        # The caller gains only in the first prefill. A later one repeats our own work.
        if self.prefill_count == 1 and self.spec.sampling.choice == 0:
            self.job.cached_tokens += count

    def score_prompt(self, logits: Array) -> None:
        """Takes the logits of the next positions of the prompt."""
        assert self.prompt_scores is not None
        count = self.spec.sampling.top_logprobs or 0
        following = self.spec.prompt.tokens[len(self.prompt_scores) + 1 :]
        for row, token in zip(logits, following, strict=False):
            self.prompt_scores.append(scores_of(row, token, count))

    def finish_prefill(self) -> None:
        self.status = Status.DECODING
        if self.prompt_scores is not None:
            self.spec.output.set_prompt_scores(self.prompt_scores)
            self.prompt_scores = None
        if delta := self.spec.output.start():
            if self.spec.sampling.max_tokens == 0:
                delta.finish_reason = "length"
            self._send(delta)

    def advance(self, logits: list[Array], draft: list[int], margin: float) -> bool:
        """Chooses the next token, and one more for each guess that was right.

        Each of its rows has `logits`, whose axes are the positions and the vocabulary.
        Returns False if a change of `margin` in a logit could have changed a choice.
        """
        sampling = self.spec.sampling
        if sampling.beams > 1:
            self._advance_beams(np.stack([row[-1] for row in logits]))
            return True
        if self._sampler is None:
            self._sampler = Sampler(sampling, self.spec.prompt.tokens)
        for row, guess in zip(logits[0], [*draft, None], strict=True):
            token = self._sampler.choose(row, margin)
            if token is None:
                return False
            self._sampler.append(token)
            self.next_ids = [token]
            scores = None
            if sampling.top_logprobs is not None:
                scores = scores_of(row, token, sampling.top_logprobs)
            self._emit(token, scores)
            if token != guess or self.status is Status.FINISHED:
                break
        return True

    def _advance_beams(self, logits: Array) -> None:
        spec = self.spec
        if self._search is None:
            self._search = BeamSearch(
                spec.sampling, spec.prompt.tokens, spec.output.would_stop
            )
        best = self._search.advance(logits)
        if best is None:
            beams = self._search.running
            self.rows = [self.rows[beam.parent] for beam in beams]
            self.next_ids = [beam.ids[-1] for beam in beams]
            return
        # No row may hold the winner's entries, so none must reach the prefix cache.
        self.drop_cache()
        for index, token in enumerate(best.ids):
            if self.status is Status.FINISHED:
                break
            scores = best.scores[index] if best.scores else None
            self._emit(token, scores, is_last=index + 1 == len(best.ids))

    def _emit(self, token: int, scores: Scores | None, is_last: bool = False) -> None:
        sampling = self.spec.sampling
        self._record_time()
        self.output_ids.append(token)
        is_end = token in sampling.end_tokens
        is_at_limit = len(self.output_ids) == sampling.max_tokens
        finish_reason: FinishReason | None = None
        # At the limit, an end token may have been forced on the model.
        if is_at_limit and (not is_end or sampling.forced_last is not None):
            finish_reason = "length"
        elif is_end or is_last:
            finish_reason = "stop"
        self._send(
            self.spec.output.add(SampledToken(token, scores, is_end, finish_reason))
        )

    def _send(self, delta: CompletionDelta) -> None:
        if delta.finish_reason:
            self.status = Status.FINISHED
        self.job.add(self._index, delta)

    def _record_time(self) -> None:
        stats = self.job.pending.stats
        now = time.monotonic()
        times = stats.token_gaps if self.output_ids else stats.first_token_seconds
        times.append(now - self._last_token_at)
        self._last_token_at = now
