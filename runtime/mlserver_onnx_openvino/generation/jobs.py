"""A request to generate, and the results of its sequences."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from ..core.details import Details
from ..core.errors import InvalidRequest, RequestError
from ..core.messages import InferRequest, Progress
from ..core.runs import current_call
from .sequence import Sequence, SequenceSpec, TokenOutput

# An update has an entry for each sequence of its job, and costs as much as a few more.
_MOST_UNREAD_ENTRIES = 1 << 14
_ENTRIES_AN_UPDATE = 8
# In one reply or one event, with the alternatives. Each takes about 150 bytes.
MOST_LOGPROBS = 1 << 20


def too_many_logprobs() -> InvalidRequest:
    return InvalidRequest(
        f"the reply would have over {MOST_LOGPROBS} log-probabilities: send fewer "
        "prompts at a time, or lower `logprobs`"
    )


@dataclass
class Update:
    """What a job has made since its last update. The lists have an entry a sequence."""

    texts: list[str]
    tokens: list[list[int]]
    progress: Progress
    batch_rows: list[int] = field(default_factory=list)
    logprob_count: int = 0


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
        self.request_id = request.id
        self.deadline = request.deadline
        self.call = current_call.get()
        self.received_at = received_at
        self.updates = asyncio.Queue[Update | RequestError]()
        self.is_over = False
        # While this is set, its caller has fallen behind, and it has no place.
        self.is_paused = False
        self.started_at: float | None = None
        self.prefill_seconds = 0.0
        self.reasoning_tokens = 0
        # The sequences that have no place yet.
        self.waiting = deque(Sequence(self, *pair) for pair in enumerate(specs))
        self._is_stream = is_stream
        self._count = len(specs)
        self._unfinished = len(specs)
        # A decoder's start token is no part of what the caller sent.
        self._prompt_tokens = sum(
            len(spec.prompt.encoder_inputs or spec.prompt.tokens)
            for spec in specs
            if not spec.sampling.choice
        )
        self._new_tokens = 0
        self.cached_tokens = 0
        self._has_news = False
        self.pending = self._empty_update(is_first=True)

    @property
    def is_far_ahead(self) -> bool:
        """Whether more updates wait for the caller than it may hold in memory."""
        most = _MOST_UNREAD_ENTRIES // (self._count + _ENTRIES_AN_UPDATE)
        return self.updates.qsize() >= most

    def note(self, index: int, output: TokenOutput) -> None:
        pending = self.pending
        (token, text, reason, details) = output
        if token is not None:
            pending.tokens[index].append(token)
            self._new_tokens += 1
        pending.texts[index] += text
        pending.progress.finish_reasons[index] = reason
        if details:
            pending.progress.details.setdefault(index, Details()).extend(details)
            pending.logprob_count += sum(1 + len(each.top) for each in details.logprobs)
            if pending.logprob_count > MOST_LOGPROBS:
                raise too_many_logprobs()
        self._unfinished -= reason is not None
        self._has_news |= bool(text or reason or details)

    def take_update(self) -> Update | None:
        """None while there is nothing that the caller should get yet."""
        if not self._has_news or (self._unfinished and not self._is_stream):
            return None
        update = self.pending
        self.pending = self._empty_update(is_first=False)
        update.progress.completion_tokens = self._new_tokens
        update.progress.prefill_seconds = self.prefill_seconds
        update.progress.reasoning_tokens = self.reasoning_tokens
        update.progress.cached_tokens = self.cached_tokens
        update.progress.is_last = not self._unfinished
        self._has_news = False
        return update

    def _empty_update(self, is_first: bool) -> Update:
        progress = Progress([None] * self._count, self._prompt_tokens, is_first)
        return Update([""] * self._count, [[] for _ in range(self._count)], progress)
