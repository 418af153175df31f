"""Hands jobs from the event loop to the instances in groups.

Waking an instance costs more than a small model's row. So while the event loop is busy
with other requests, jobs for such a model share one wake-up. A lone job never waits.
"""

import asyncio
import time
from collections.abc import Callable

from .jobs import Job

# Seconds of work that are worth a wake-up, and the longest that a job may gather.
_ENOUGH_WORK = 0.005
_LONGEST = 0.005
# The event loop has nothing else to do when so many turns in a row are this short.
_IDLE_TURNS, _IDLE_TURN = 8, 0.00005
# Jobs gather only if two have overlapped this lately.
_CROWD_MEMORY = 0.05


class Coalescer:
    def __init__(self, most: int, hand_over: Callable[[list[Job]], None]) -> None:
        self._most, self._hand_over = most, hand_over
        self._loop = asyncio.get_running_loop()
        self._jobs: list[Job] = []
        self._crowded_until = 0.0

    def add(self, job: Job, has_company: bool, seconds_a_row: float) -> None:
        jobs, now = self._jobs, job.queued_at
        jobs.append(job)
        if has_company:
            self._crowded_until = now + _CROWD_MEMORY
        if (
            now > self._crowded_until
            or len(jobs) >= self._most
            or len(jobs) * seconds_a_row > _ENOUGH_WORK
        ):
            self._flush()
        elif len(jobs) == 1:
            self._loop.call_soon(self._look_again, jobs, now, 0)

    def _look_again(self, jobs: list[Job], since: float, idle_turns: int) -> None:
        if jobs is not self._jobs:
            return
        now = time.monotonic()
        idle_turns = idle_turns + 1 if now - since < _IDLE_TURN else 0
        if idle_turns < _IDLE_TURNS and now - jobs[0].queued_at < _LONGEST:
            self._loop.call_soon(self._look_again, jobs, now, idle_turns)
        else:
            self._flush()

    def _flush(self) -> None:
        jobs, self._jobs = self._jobs, []
        self._hand_over([job for job in jobs if not job.future.done()])
