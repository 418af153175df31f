"""A request to generate, and the results of its sequences."""

import asyncio
from dataclasses import dataclass, field

from ..core.errors import InvalidRequest, RequestError
from ..core.messages import GenerationStats, InferRequest
from ..core.runs import current_call
from .outputs import CompletionDelta, GenerationOutput
from .spec import SequenceSpec

# A stream is paused when its unread updates hold this many entries. An update counts as
# one entry for each sequence of its job, and a few more for itself.
_MAX_UNREAD_ENTRIES = 1 << 14
_ENTRIES_PER_UPDATE = 8
# This limits one reply or one event, with the alternatives. Each takes about 150 bytes.
MAX_LOGPROBS = 1 << 20


def too_many_logprobs() -> InvalidRequest:
    return InvalidRequest(
        f"the reply would have over {MAX_LOGPROBS} log-probabilities: send fewer "
        "prompts at a time, or lower `logprobs`"
    )


@dataclass
class Update:
    """What a job has produced since its last update."""

    output: GenerationOutput
    stats: GenerationStats
    # The number of rows of each decoding step.
    batch_rows: list[int] = field(default_factory=list)
    logprob_count: int = 0


class GenerationJob:
    """One request's sequences, and the way for their results back to its caller.

    The event loop makes it, and calls `next_update` and `end`. Everything else
    belongs to the engine's thread.
    """

    def __init__(
        self,
        request: InferRequest,
        specs: list[SequenceSpec],
        is_stream: bool,
        received_at: float,
    ) -> None:
        self.request_id = request.id
        self.deadline = request.deadline
        self.call = current_call.get()
        self.specs = specs
        self.received_at = received_at
        self.started_at: float | None = None
        self.updates = asyncio.Queue[Update | RequestError]()
        # The job has failed, or its caller has left.
        self.is_over = False
        # Its caller has fallen behind, so its sequences have given up their slots.
        self.is_paused = False
        self.prefill_seconds = 0.0
        self.cached_tokens = 0
        self._is_stream = is_stream
        self._unfinished = len(specs)
        # A decoder's start token is no part of what the caller sent.
        self._prompt_tokens = sum(
            len(spec.prompt.encoder_inputs or spec.prompt.tokens)
            for spec in specs
            if spec.sampling.choice == 0
        )
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._has_news = False
        self.pending = self._empty_update(is_first=True)

    async def next_update(self) -> Update:
        """For the event loop. Raises the error that has ended the job, if any."""
        update = await self.updates.get()
        if isinstance(update, RequestError):
            raise update
        return update

    def end(self) -> None:
        """For the event loop, once its caller has all results or has left."""
        self.is_over = True
        for spec in self.specs:
            spec.output.close()

    @property
    def is_far_ahead(self) -> bool:
        """Whether more updates wait for the caller than we are willing to hold."""
        limit = _MAX_UNREAD_ENTRIES // (len(self.specs) + _ENTRIES_PER_UPDATE)
        return self.updates.qsize() >= limit

    def add(self, index: int, delta: CompletionDelta) -> None:
        """Adds what the sequence with this index has produced to the next update."""
        pending = self.pending
        pending.logprob_count += sum(1 + len(entry.top) for entry in delta.logprobs)
        if pending.logprob_count > MAX_LOGPROBS:
            raise too_many_logprobs()
        self._completion_tokens += len(delta.token_ids)
        self._reasoning_tokens += delta.reasoning_tokens
        if delta.finish_reason:
            self._unfinished -= 1
        if delta.is_visible:
            self._has_news = True
        if earlier := pending.output.deltas.get(index):
            earlier.extend(delta)
        else:
            pending.output.deltas[index] = delta

    def take_update(self) -> Update | None:
        """Returns None while there is nothing that the caller should get yet."""
        if not self._has_news or (self._unfinished and not self._is_stream):
            return None
        update = self.pending
        update.stats.completion_tokens = self._completion_tokens
        update.stats.reasoning_tokens = self._reasoning_tokens
        update.stats.cached_tokens = self.cached_tokens
        update.stats.prefill_seconds = self.prefill_seconds
        update.stats.is_last = not self._unfinished
        self.pending = self._empty_update(is_first=False)
        self._has_news = False
        return update

    def _empty_update(self, is_first: bool) -> Update:
        stats = GenerationStats(self._prompt_tokens, is_first)
        return Update(GenerationOutput(len(self.specs)), stats)
