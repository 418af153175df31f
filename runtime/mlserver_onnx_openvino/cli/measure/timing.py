"""Times models under the same load, in turns, as a machine's speed drifts."""

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.base import Backend
from ...core.spare_cpus import READING_SECONDS
from .samples import SampleRequest, ask

# A smaller gain may be chance, and is not worth a change.
MIN_GAIN = 1.1
# How many callers a model is timed with, unless the user says otherwise.
CONCURRENCY = 16
_ROUNDS = 5
_ROUND_SECONDS = 0.25
_MAX_REQUESTS = 4096
# On a noisy machine, rounds are added until the gain's standard error is this small, or
# the rounds have taken this long.
_STANDARD_ERROR = 0.025
_MAX_SECONDS = 12
# After two rounds, a model this far behind the one to beat is timed no further.
_HOPELESS = 0.7
_LATENCY_REQUESTS = 8


@dataclass(frozen=True)
class Speed:
    requests_a_second: float
    # Of one request at a time.
    latency_ms: float
    # The throughput as a multiple of the baseline's.
    gain: float


def needs_another_round(gains: Sequence[float], to_beat: float, has_time: bool) -> bool:
    if len(gains) > 1 and max(gains) < to_beat * _HOPELESS:
        return False
    if len(gains) < _ROUNDS:
        return True
    error = statistics.stdev(map(math.log, gains)) / math.sqrt(len(gains))
    return has_time and error > _STANDARD_ERROR


class Stopwatch:
    """Compares models with `baseline`, each under `concurrency` callers."""

    def __init__(
        self, baseline: Backend, samples: Sequence[SampleRequest], concurrency: int
    ) -> None:
        self._baseline = baseline
        self._samples = samples
        self._callers = concurrency
        self._turns = itertools.cycle(samples)
        self._count = 0

    async def time(self, backend: Backend, to_beat: float = 0) -> Speed:
        if not self._count:
            await self._choose_count()
        both = list(dict.fromkeys([backend, self._baseline]))
        # This first run warms up the shapes.
        await self._seconds(backend, self._next(self._callers))
        rates = list[float]()
        gains = list[float]()
        until = time.monotonic() + _MAX_SECONDS
        while needs_another_round(gains, to_beat, time.monotonic() < until):
            work = self._next(self._count)
            seconds = {}
            for each in both:
                if self._callers == 1:
                    await self._settle(each)
                seconds[each] = await self._seconds(each, work)
            both.reverse()
            rates.append(len(work) / seconds[backend])
            gains.append(seconds[self._baseline] / seconds[backend])
        await self._settle(backend)
        few = itertools.islice(itertools.cycle(self._samples), _LATENCY_REQUESTS)
        latency = statistics.median([await self._seconds(backend, [s]) for s in few])
        return Speed(statistics.median(rates), latency * 1000, statistics.median(gains))

    async def _settle(self, backend: Backend) -> None:
        """Lets a model see that the other one has left the cores idle."""
        await ask(backend, self._samples[0])
        await asyncio.sleep(READING_SECONDS)

    async def _choose_count(self) -> None:
        work = self._next(self._callers)
        seconds = min([await self._seconds(self._baseline, work) for _ in range(2)])
        # With a single request each, the callers would never meet a busy model.
        minimum = 2 if seconds < 4 * _ROUND_SECONDS else 1
        per_caller = max(minimum, math.ceil(_ROUND_SECONDS / seconds))
        self._count = min(per_caller * self._callers, _MAX_REQUESTS)

    def _next(self, count: int) -> list[SampleRequest]:
        return list(itertools.islice(self._turns, count))

    async def _seconds(self, backend: Backend, work: Sequence[SampleRequest]) -> float:
        left = iter(work)
        started = time.perf_counter()

        async def call() -> None:
            for sample in left:
                await ask(backend, sample)

        await asyncio.gather(*(call() for _ in range(min(self._callers, len(work)))))
        return time.perf_counter() - started
