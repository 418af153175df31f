"""Estimates how long a model's runs take, from the runs so far."""

import functools
from collections.abc import Hashable

_MAX_KEYS = 1024


class RunTimes:
    """A moving average of the seconds for each unit of cost, by batch key.

    Any thread may use it.
    """

    def __init__(self) -> None:
        # Each key has a cell, and the least recently used are forgotten.
        self._cell = functools.lru_cache(_MAX_KEYS)(lambda _: [0.0])

    def estimate(self, key: Hashable, cost: int) -> float:
        """Seconds, or 0 if nothing with this key has run yet."""
        return float(self._cell(key)[0] * cost)

    def observe(self, key: Hashable, cost: int, seconds: float) -> None:
        cell = self._cell(key)
        seen = seconds / cost
        cell[0] = (seen + (cell[0] or seen)) / 2
