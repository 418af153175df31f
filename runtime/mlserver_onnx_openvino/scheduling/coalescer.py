"""Collects the jobs that arrive together, so that they reach the queue together.

Otherwise the first would start a run by itself, and the rest would wait for that. So
while the event loop is busy reading other requests, jobs wait briefly. A request that
is alone waits only for the end of the loop's current iteration.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

_Job = TypeVar("_Job")
_MAX_WAIT_SECONDS = 0.005
# The event loop counts as idle after this many iterations in a row that are this short.
_IDLE_ITERATIONS = 2
_IDLE_ITERATION_SECONDS = 0.00005
# Jobs wait only if two of them have overlapped within this many seconds.
_CONCURRENCY_MEMORY_SECONDS = 0.05


class Coalescer(Generic[_Job]):
    """Passes groups of up to `limit` jobs to `submit`, all on the event loop."""

    def __init__(
        self,
        limit: int,
        submit: Callable[[list[_Job]], None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._limit = limit
        self._submit = submit
        self._loop = loop
        self._jobs: list[_Job] = []
        self._concurrent_until = 0.0
        self._first_added = 0.0

    def add(self, job: _Job, now: float, others_pending: bool) -> None:
        jobs = self._jobs
        jobs.append(job)
        if others_pending:
            self._concurrent_until = now + _CONCURRENCY_MEMORY_SECONDS
        if len(jobs) >= self._limit:
            self._flush()
        elif len(jobs) == 1:
            self._first_added = now
            self._loop.call_soon(self._flush_when_idle, jobs, now, 0)

    def _flush_when_idle(self, jobs: list[_Job], since: float, idle: int) -> None:
        if jobs is not self._jobs:
            return  # These were flushed already.
        now = time.monotonic()
        idle = idle + 1 if now - since < _IDLE_ITERATION_SECONDS else 0
        until = min(self._concurrent_until, self._first_added + _MAX_WAIT_SECONDS)
        if idle < _IDLE_ITERATIONS and now < until:
            self._loop.call_soon(self._flush_when_idle, jobs, now, idle)
        else:
            self._flush()

    def _flush(self) -> None:
        jobs = self._jobs
        self._jobs = []
        self._submit(jobs)
