"""Estimates how long a model's runs take, from the runs so far."""

from collections.abc import Hashable

_KEYS_KEPT = 1024


class RunTimes:
    """A moving average of the seconds for each unit of cost, by batch key.

    Any thread may use it. An update that is lost in a race does no harm.
    """

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}

    def estimate(self, key: Hashable, cost: int) -> float:
        """Seconds, or 0 if nothing with this key has run yet."""
        return self._seconds.get(key, 0) * cost

    def observe(self, key: Hashable, cost: int, seconds: float) -> None:
        if len(self._seconds) >= _KEYS_KEPT:
            self._seconds.clear()
        seen = seconds / cost
        self._seconds[key] = (seen + self._seconds.get(key, seen)) / 2
