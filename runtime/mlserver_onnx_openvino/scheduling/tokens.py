"""Batches by tokens: texts of about one length share a run, from whichever request."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.tensors import Array, Tensors
from .jobs import Batch, Job, Occupancy

# One more run costs about as much as this many tokens, so a run has no more padding.
_MAX_PADDING = 24
# Less work than this is not worth sharing among idle instances.
_MIN_SHARE = 64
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

    # This includes the padding. A longer text runs alone.
    tokens: int
    rows: int
    # Whether texts of different lengths may share a run.
    pads: bool
    # The length to which the graph has every text padded, or -1.
    width: int = -1
    # Texts share a run only if they have this token equally often.
    counted_token: int | None = None


class TokenBatching:
    """Sorts the texts of all requests by length, and batches those of about one length.

    Requests are served round-robin, each with its longest text. So a short request
    waits for one run of a large one, and not for all of them.
    """

    def __init__(
        self,
        limits: TextLimits,
        collate: Callable[[Sequence[Text]], Tensors],
        split: Callable[[Tensors, Sequence[Text]], Sequence[Any]],
    ) -> None:
        self._limits = limits
        self.collate = collate
        self.split = split

    def weigh(self, job: Job) -> None:
        least = max(self._limits.width, 1)
        lengths = [max(len(text.ids), least) for text in job.items]
        job.waiting = sorted(zip(lengths, itertools.count()))
        job.cost = sum(lengths)

    def take(self, queue: deque[Job], load: Occupancy) -> list[Batch]:
        limits = self._limits
        backlog = sum(job.cost for job in self._next(queue))
        if limits.rows > 1:
            share = max(backlog // load.idle, _MIN_SHARE)
            return [self._take_batch(queue, min(limits.tokens, share))]
        # These texts must run alone. With a long backlog, one instance takes a series
        # of them, which saves most wake-ups of the event loop. Others are left enough.
        room = min(backlog // (load.instances + 1), limits.tokens, _SERIES_TOKENS)
        series: list[Batch] = []
        while queue and queue[0].policy is self:
            room -= queue[0].waiting[-1][0]
            if room < 0 and series:
                break
            series.append(self._take_batch(queue, 1))
        return series

    def rows(self, batch: Batch) -> int:
        return len(batch)

    def _take_batch(self, queue: deque[Job], capacity: int) -> Batch:
        limits = self._limits
        target, _ = queue[0].waiting[-1]
        max_padding = _MAX_PADDING if limits.pads else 0
        chosen: list[tuple[Job, tuple[int, int]]] = []
        longest = 0
        total = 0
        for job, entry in self._nearest(queue, target, max(capacity // target, 1)):
            width = max(longest, entry[0])
            padded = width * (len(chosen) + 1)
            padding = padded - total - entry[0]
            if chosen and (padded > capacity or padding > max_padding):
                continue
            if chosen and self._count(job, entry) != self._count(*chosen[0]):
                continue
            chosen.append((job, entry))
            longest = width
            total = total + entry[0]
            if len(chosen) == limits.rows:
                break
        queue.rotate(-1)
        for job, entry in chosen:
            del job.waiting[bisect.bisect_left(job.waiting, entry)]
            job.cost -= entry[0]
            if not job.waiting:
                queue.remove(job)
        return [(job, index) for job, (_, index) in chosen]

    def _count(self, job: Job, entry: tuple[int, int]) -> int:
        if (token := self._limits.counted_token) is None:
            return 0
        return int((job.items[entry[1]].ids == token).sum())

    def _nearest(
        self, queue: deque[Job], length: int, count: int
    ) -> list[tuple[Job, tuple[int, int]]]:
        """Returns each request's texts of the nearest lengths, the nearest first."""
        candidates = []
        for job in self._next(queue):
            at = bisect.bisect_left(job.waiting, (length,))
            candidates += [
                (job, entry) for entry in job.waiting[max(at - count, 0) : at + count]
            ]
        return sorted(candidates, key=lambda pair: abs(pair[1][0] - length))

    def _next(self, queue: deque[Job]) -> list[Job]:
        jobs = itertools.islice(queue, _REQUESTS_SEARCHED)
        return [job for job in jobs if job.policy is self]
