"""Batches by tokens: texts of about one length share a run, from whichever request."""

import asyncio
import bisect
import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..core.messages import InferResult
from ..core.tensors import Array

# One more run costs about as much as this many tokens, so a run has no more padding.
_MOST_PADDING = 24
# Less work than this is not worth sharing among idle instances.
_LEAST_SHARE = 64
# A run looks for texts in this many requests, which are those whose turn is next.
_REQUESTS_SEARCHED = 64
# The first text of a series waits for its reply while at most this many tokens run.
_SERIES_TOKENS = 160


@dataclass(frozen=True, slots=True, eq=False)
class Text:
    """The tokens of one text or one pair."""

    ids: Array
    types: Array
    # How many leading tokens the pooling leaves out.
    skipped: int = 0


@dataclass(frozen=True)
class TextLimits:
    """What may share a run."""

    # Including the padding. A longer text runs alone.
    tokens: int
    rows: int
    # Whether texts of different lengths may.
    pads: bool
    # The length to which the graph has every text padded, or -1.
    width: int = -1


@dataclass(eq=False)
class TextJob:
    """One request's texts. Its result has one output, `rows`, with a row for each."""

    request_id: str
    texts: Sequence[Text]
    call: int
    future: asyncio.Future[InferResult]
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    # The padded length and the number of each text that waits, shortest first.
    waiting: list[tuple[int, int]] = field(default_factory=list)
    # The instances' threads fill these in.
    result: InferResult | None = None
    finished: int = 0


TextBatch = list[tuple[TextJob, int]]


class TextQueue:
    """The requests take turns to have their longest text run, with others like it.

    So a short request waits for one run of a large one, not for all of them. The
    scheduler's lock guards everything here.
    """

    def __init__(self, limits: TextLimits) -> None:
        self._limits = limits
        self.jobs: deque[TextJob] = deque()
        self.runs_alone = limits.rows == 1
        self._tokens = 0

    def add(self, job: TextJob) -> None:
        least = max(self._limits.width, 1)
        lengths = [max(len(text.ids), least) for text in job.texts]
        job.waiting = sorted(zip(lengths, itertools.count()))
        self._tokens += sum(lengths)
        self.jobs.append(job)

    def remove(self, job: TextJob) -> None:
        if job.waiting:
            self.jobs.remove(job)
            self._tokens -= sum(length for length, _ in job.waiting)
            job.waiting = []

    def take(self, idle_instances: int) -> TextBatch:
        limits, first = self._limits, self.jobs[0]
        share = max(self._tokens // idle_instances, _LEAST_SHARE)
        capacity, (wanted, _) = min(limits.tokens, share), first.waiting[-1]
        chosen: list[tuple[TextJob, tuple[int, int]]] = []
        longest = total = 0
        for job, entry in self._nearest(wanted, max(capacity // wanted, 1)):
            width = max(longest, entry[0])
            padded = width * (len(chosen) + 1)
            padding = padded - total - entry[0]
            if chosen and (padded > capacity or padding > _MOST_PADDING * limits.pads):
                continue
            chosen.append((job, entry))
            longest, total = width, total + entry[0]
            if len(chosen) == limits.rows:
                break
        self._tokens -= total
        self.jobs.rotate(-1)
        for job, entry in chosen:
            job.started_at = job.started_at or time.monotonic()
            del job.waiting[bisect.bisect_left(job.waiting, entry)]
            if not job.waiting:
                self.jobs.remove(job)
        return [(job, number) for job, (_, number) in chosen]

    def take_series(self, instances: int) -> TextBatch:
        """For texts that must run alone: the next, and more if the backlog is long.

        One instance runs them in turn and answers them together, which saves most of
        the wake-ups of the event loops. The other instances are left enough to do.
        """
        room = min(self._tokens // (instances + 1), self._limits.tokens, _SERIES_TOKENS)
        left, series = self._tokens - room, self.take(1)
        while self.jobs and self._tokens - self.jobs[0].waiting[-1][0] >= left:
            series += self.take(1)
        return series

    def _nearest(
        self, length: int, count: int
    ) -> list[tuple[TextJob, tuple[int, int]]]:
        """Up to `count` on each side from each request. The first one wins a tie."""
        found = []
        for job in itertools.islice(self.jobs, _REQUESTS_SEARCHED):
            at = bisect.bisect_left(job.waiting, (length,))
            found += [
                (job, entry) for entry in job.waiting[max(at - count, 0) : at + count]
            ]
        return sorted(found, key=lambda pair: abs(pair[1][0] - length))
