"""Follows how many cores other processes leave to this one."""

import math
import time
from typing import NamedTuple

from .resources import unused_cpu_seconds

# The kernel counts idle time in steps of 10 ms, so a reading must span many of them.
READING_SECONDS = 0.25
# A request's own front end and client may take this much of a core.
_SLACK = 0.5


class _Reading(NamedTuple):
    taken_at: float
    own_seconds: float
    unused_seconds: dict[str, float]


class SpareCpus:
    """For one thread at a time. Until its second reading, all cores count as spare."""

    def __init__(self) -> None:
        self._last = _read()
        self._count = math.inf

    def suffice_for(self, threads: int) -> bool:
        last = self._last
        if time.monotonic() - last.taken_at >= READING_SECONDS:
            now = _read()
            unused = min(
                (
                    now.unused_seconds[limit] - last.unused_seconds[limit]
                    for limit in now.unused_seconds.keys() & last.unused_seconds.keys()
                ),
                default=math.inf,
            )
            own = now.own_seconds - last.own_seconds
            self._count = (unused + own) / (now.taken_at - last.taken_at)
            self._last = now
        return self._count + _SLACK >= threads


def _read() -> _Reading:
    return _Reading(time.monotonic(), time.process_time(), unused_cpu_seconds())
