"""A request to generate, the state of each of its sequences, and their results."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..core.errors import RequestError
from ..core.messages import InferRequest, Progress
from ..core.runs import current_call
from ..core.tensors import Array
from .cache import Cache
from .decoder import Prefill, Prompt
from .logits_processors import Sampling
from .prefix_cache import BLOCK_TOKENS, extend_keys
from .sampler import Sampler

# An update has an entry for each sequence of its job, and costs as much as a few more.
_MOST_UNREAD_ENTRIES, _ENTRIES_AN_UPDATE = 1 << 14, 8


class TextStream(Protocol):
    """Turns one sequence's tokens into text, as they come."""

    # Whether the text has reached a stop string.
    has_stopped: bool

    def add(self, token: int) -> str:
        """The text that has become certain."""

    def finish(self, is_cut: bool) -> str:
        """The text that was held back. `is_cut` says that the model was not done."""


@dataclass(frozen=True)
class SequenceSpec:
    """What to generate for one prompt."""

    prompt: Prompt
    sampling: Sampling
    text: TextStream
    # Sequences share entries of the prefix cache only if this is equal.
    cache_salt: bytes = b""


class TokenOutput(NamedTuple):
    """One generated token, and the text that became certain with it."""

    id: int
    text: str
    finish_reason: str | None


@dataclass
class Update:
    """What a job has made since its last update. The lists have an entry a sequence."""

    texts: list[str]
    tokens: list[list[int]]
    progress: Progress
    batch_rows: list[int] = field(default_factory=list)


class GenerationJob:
    """Made on the event loop, which reads `updates` and may set `is_over`.

    All else belongs to the thread of the `GenerationScheduler`.
    """

    def __init__(
        self,
        request: InferRequest,
        specs: list[SequenceSpec],
        is_stream: bool,
        received_at: float,
    ) -> None:
        self.request_id, self.deadline = request.id, request.deadline
        self.call, self.received_at = current_call.get(), received_at
        self.updates = asyncio.Queue[Update | RequestError]()
        self.is_over = False
        # While this is set, its caller has fallen behind, and it has no place.
        self.is_paused = False
        self.started_at: float | None = None
        # The sequences that have no place yet.
        self.waiting = deque(Sequence(self, *pair) for pair in enumerate(specs))
        self._is_stream, self._count = is_stream, len(specs)
        self._unfinished = len(specs)
        # A decoder's start token is no part of what the caller sent.
        self._prompt_tokens = sum(
            len(spec.prompt.encoder_inputs or spec.prompt.tokens) for spec in specs
        )
        self._new_tokens, self.cached_tokens, self._has_news = 0, 0, False
        self.pending = self._empty_update(is_first=True)

    @property
    def is_far_ahead(self) -> bool:
        """Whether more updates wait for the caller than it may hold in memory."""
        most = _MOST_UNREAD_ENTRIES // (self._count + _ENTRIES_AN_UPDATE)
        return self.updates.qsize() >= most

    def note(self, index: int, output: TokenOutput) -> None:
        pending, (token, text, reason) = self.pending, output
        pending.tokens[index].append(token)
        pending.texts[index] += text
        pending.progress.finish_reasons[index] = reason
        self._new_tokens += 1
        self._unfinished -= reason is not None
        self._has_news |= bool(text or reason)

    def take_update(self) -> Update | None:
        """None while there is nothing that the caller should get yet."""
        if not self._has_news or (self._unfinished and not self._is_stream):
            return None
        update, self.pending = self.pending, self._empty_update(is_first=False)
        update.progress.completion_tokens = self._new_tokens
        update.progress.cached_tokens = self.cached_tokens
        update.progress.is_last, self._has_news = not self._unfinished, False
        return update

    def _empty_update(self, is_first: bool) -> Update:
        progress = Progress([None] * self._count, self._prompt_tokens, is_first)
        return Update([""] * self._count, [[] for _ in range(self._count)], progress)


class Sequence:
    """One prompt on its way. It has `prefill` or `cache` while it has a place."""

    prefill: Iterator[Prefill] | None = None
    cache: Cache | None = None
    # Its row in `cache`.
    row = 0
    # It was in a batch that failed, and may have been the cause.
    runs_alone = False
    is_finished = was_preempted = False
    # Its last prefill took nothing from the prefix cache.
    is_exact = True

    def __init__(self, job: GenerationJob, index: int, spec: SequenceSpec) -> None:
        self.job, self._index, self.spec = job, index, spec
        self.output_ids: list[int] = []
        self._sampler: Sampler | None = None
        self._last_token_at = job.received_at
        self._block_keys: list[bytes] = []

    @property
    def length(self) -> int:
        """How many tokens its cache holds after its next step."""
        return len(self.spec.prompt.tokens) + len(self.output_ids)

    @property
    def source_length(self) -> int:
        return len(self.spec.prompt.encoder_inputs)

    def block_keys(self) -> list[bytes]:
        """Those of the prefix cache, for the prompt and the tokens made so far."""
        if len(self._block_keys) < self.length // BLOCK_TOKENS:
            tokens = [*self.spec.prompt.tokens, *self.output_ids]
            extend_keys(self._block_keys, tokens, self.spec.cache_salt)
        return self._block_keys

    def note_cached(self, count: int) -> None:
        """Only its first prefill is the caller's gain. A later one repeats our work."""
        self.is_exact = False
        if not (self.output_ids or self.was_preempted):
            self.job.cached_tokens += count

    def advance(self, logits: Array, margin: float) -> bool:
        """Make the next token. False if the logits are too close to call."""
        sampling, stream = self.spec.sampling, self.spec.text
        self._sampler = self._sampler or Sampler(sampling, self.spec.prompt.tokens)
        if (token := self._sampler.choose(logits, margin)) is None:
            return False
        self._note_time()
        self._sampler.append(token)
        self.output_ids.append(token)
        is_end = token in sampling.end_tokens
        is_cut = len(self.output_ids) == sampling.max_tokens and (
            not is_end or sampling.forced_last is not None
        )
        text = "" if is_end else stream.add(token)
        if is_end or is_cut:
            text += stream.finish(is_cut)
        has_stopped = stream.has_stopped or (is_end and not is_cut)
        reason = "stop" if has_stopped else "length" if is_cut else None
        self.is_finished = reason is not None
        self.job.note(self._index, TokenOutput(token, text, reason))
        return True

    def _note_time(self) -> None:
        progress, now = self.job.pending.progress, time.monotonic()
        times = progress.token_gaps if self.output_ids else progress.first_token_seconds
        times.append(now - self._last_token_at)
        self._last_token_at = now
