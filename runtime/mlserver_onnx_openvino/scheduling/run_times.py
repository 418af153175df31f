"""Estimates how long a model's runs take, from the runs so far."""

import threading
from collections.abc import Hashable

import cachetools

_MAX_KEYS = 1024


class RunTimes:
    """A moving average of the seconds for each unit of cost, by batch key.

    Any thread may use it.
    """

    def __init__(self) -> None:
        # A look-up changes nothing in this kind of cache, so it needs no lock.
        self._seconds = cachetools.FIFOCache[Hashable, float](_MAX_KEYS)
        self._lock = threading.Lock()

    def estimate(self, key: Hashable, cost: int) -> float:
        """Returns seconds, or 0 if nothing with this key has run yet."""
        try:
            return self._seconds[key] * cost
        except KeyError:
            return 0.0

    def observe(self, key: Hashable, cost: int, seconds: float) -> None:
        latest = seconds / cost
        with self._lock:
            self._seconds[key] = (latest + self._seconds.get(key, latest)) / 2
