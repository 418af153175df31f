"""Our Prometheus metrics. Only a loaded model's name and version become labels.

They are plain numbers that are read at each scrape: the library's own classes take a
lock for every update, which would add a fifth to the cost of a small request.
"""

import asyncio
import functools
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from prometheus_client import REGISTRY
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..backends.base import Backend
from ..config.model_info import ModelKind
from ..core.errors import REASONS
from ..core.messages import CPU, OPENVINO, GenerationStats, Placement
from ..core.tensors import Array
from .admission import AdmissionController
from .memory import memory_budget
from .shared_counters import SharedCounter

_VERSION = ["model", "version"]
_SECONDS = (
    *(0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
    *(60.0, 120.0, 300.0, 600.0),
)
_ROWS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
_GENERATOR_COUNTS = (
    "preemptions",
    "prefix_cache_evictions",
    "drafted_tokens",
    "accepted_tokens",
)
_TOKENS_PER_FOLD = 4096
# For each type and name of metric, this has its description and its other labels.
_FAMILIES: dict[Any, dict[str, list[str]]] = {
    HistogramMetricFamily: {
        "queue_seconds": ["Time that a request waited for an instance"],
        "inference_seconds": ["Time of a request's run"],
        "codec_seconds": ["Time to decode or to encode", "direction"],
        "batch_rows": ["Rows in a run"],
        "time_to_first_token_seconds": ["Time from a request to its first token"],
        "time_between_tokens_seconds": ["Time from one token of a text to the next"],
    },
    GaugeMetricFamily: {
        "requests_in_flight": ["Requests admitted and not answered"],
        "queue_depth": ["Requests that wait for an instance"],
        "prefix_cache_bytes": ["Size of a generator's prefix cache"],
        "model_provider": ["1 for the provider in use", "provider"],
    },
    CounterMetricFamily: {
        "tokens": ["Tokens that were read or generated", "kind"],
        "preemptions": ["Texts that were paused for lack of cache"],
        "drafted_tokens": ["Tokens that speculative decoding has guessed"],
        "accepted_tokens": ["Guessed tokens that were right"],
        "prefix_cache_evictions": ["Blocks that left the prefix cache"],
        "batch_reruns": ["Batches that were run again singly"],
        "restarts": ["Times that the model's process was lost"],
        "refusals": ["Requests that got no result", "reason"],
        "fallbacks": ["Hand-overs to the CPU provider", "scope"],
    },
}


class Histogram:
    """A histogram whose `observe` only appends to a list, from any thread.

    `fold` counts the values.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._lock = threading.Lock()
        self._counts = np.zeros(len(bounds) + 1, int)
        self._sum = 0.0
        self._values: list[float] = []
        self.observe = self._values.append

    def fold(self) -> None:
        with self._lock:
            values = self._values[:]
            del self._values[: len(values)]
            self._counts += count_in_buckets(self._bounds, values)
            self._sum += sum(values)

    def take(self) -> tuple[Array, float]:
        """Returns and resets what was observed, for another histogram's `merge`."""
        self.fold()
        with self._lock:
            taken = self._counts, self._sum
            self._counts = np.zeros_like(self._counts)
            self._sum = 0.0
        return taken

    def merge(self, counts: Array, total: float) -> None:
        with self._lock:
            self._counts += counts
            self._sum += total

    def totals(self) -> tuple[int, float]:
        """The number of values, and their sum."""
        self.fold()
        with self._lock:
            return int(self._counts.sum()), self._sum

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        self.fold()
        names = [*map(str, self._bounds), "+Inf"]
        with self._lock:
            buckets = zip(names, self._counts.cumsum().tolist(), strict=True)
            family.add_metric(labels, list(buckets), self._sum)


def count_in_buckets(bounds: Sequence[float], values: Sequence[float]) -> Array:
    """The number of values in each bucket. The last is for those above all bounds."""
    return np.bincount(np.searchsorted(bounds, values), minlength=len(bounds) + 1)


def _no_refusals() -> Counter[str]:
    """Starts each counter at 0.

    A series that first appears above 0 would raise no alert.
    """
    return Counter(dict.fromkeys(REASONS, 0))


@dataclass
class MetricsDelta:
    """What another front end has added to a `VersionMetrics`, by the name of the
    attribute.
    """

    histograms: dict[str, tuple[Array, float]]
    counters: dict[str, Counter[str]]
    runs: dict[int, list[float]]
    failure_seconds: float
    last_request_at: float


class VersionMetrics:
    """The series of one model version.

    A reload keeps them, and they disappear when no handle refers to them any more.
    """

    def __init__(self, queued_at_copies: SharedCounter | None = None) -> None:
        self.queue = Histogram(_SECONDS)
        self.inference = Histogram(_SECONDS)
        self.decode = Histogram(_SECONDS)
        self.encode = Histogram(_SECONDS)
        self.batch = Histogram(_ROWS)
        self.kind = ModelKind.GRAPH
        # Only a generator has the next three.
        self.first_token = Histogram(_SECONDS)
        self.token_gap = Histogram(_SECONDS)
        self.tokens = Counter[str](prompt=0, cached=0, completion=0)
        # There are two while a replaced handle finishes its requests.
        self.admissions = weakref.WeakSet[AdmissionController]()
        self.backends = weakref.WeakSet[Backend]()
        self.provider = OPENVINO
        self.refusals = _no_refusals()
        # The next four are for Triton's statistics. `runs` has the count and the
        # seconds of the runs of each number of rows.
        self.success = Histogram(())
        self.failure_seconds = 0.0
        self.last_request_at = 0.0
        self.runs = defaultdict[int, list[float]](lambda: [0, 0.0])
        self.fallbacks = Counter[str](request=0, model=0)
        # These are the counts of `Statistics`, for the model's copies in the other
        # front ends.
        self.counts = Counter[str]()
        self.queued_at_copies = queued_at_copies or SharedCounter()

    def take(self) -> MetricsDelta:
        """Returns and resets what has been recorded, for the main process's `merge`."""
        # The main process counts for itself that a model has left OpenVINO.
        self.fallbacks["model"] = 0
        attributes = vars(self).items()
        taken = MetricsDelta(
            {
                name: each.take()
                for name, each in attributes
                if isinstance(each, Histogram)
            },
            {name: +each for name, each in attributes if isinstance(each, Counter)},
            dict(self.runs),
            self.failure_seconds,
            self.last_request_at,
        )
        for name in taken.counters:
            getattr(self, name).clear()
        self.runs.clear()
        self.failure_seconds = 0.0
        return taken

    def merge(self, increase: MetricsDelta) -> None:
        for name, observed in increase.histograms.items():
            getattr(self, name).merge(*observed)
        for name, counts in increase.counters.items():
            getattr(self, name).update(counts)
        for rows, (count, seconds) in increase.runs.items():
            self.runs[rows][0] += count
            self.runs[rows][1] += seconds
        self.failure_seconds += increase.failure_seconds
        self.last_request_at = max(self.last_request_at, increase.last_request_at)

    def fold(self) -> None:
        """Call this now and then, so that memory is bounded even without scrapes."""
        for series in vars(self).values():
            if isinstance(series, Histogram):
                series.fold()

    def series(self) -> Iterator[tuple[str, Sequence[str], Histogram | float]]:
        """The name of each metric, the values of its further labels, and its value."""
        statistics = [backend.statistics() for backend in list(self.backends)]
        counts = sum((each.counts for each in statistics), self.counts.copy())
        yield "queue_seconds", (), self.queue
        yield "inference_seconds", (), self.inference
        yield "codec_seconds", ["decode"], self.decode
        yield "codec_seconds", ["encode"], self.encode
        yield "batch_rows", (), self.batch
        in_flight = (each.in_flight.total() for each in self.admissions)
        yield "requests_in_flight", (), sum(in_flight)
        queued = sum(each.queued for each in statistics) + self.queued_at_copies.total()
        yield "queue_depth", (), queued
        yield from ((name, (), counts[name]) for name in ("batch_reruns", "restarts"))
        yield from (
            ("model_provider", [p], p == self.provider) for p in (OPENVINO, CPU)
        )
        yield from (("refusals", [key], n) for key, n in list(self.refusals.items()))
        yield from (("fallbacks", [key], n) for key, n in self.fallbacks.items())
        if self.kind is ModelKind.GENERATOR:
            yield "time_to_first_token_seconds", (), self.first_token
            yield "time_between_tokens_seconds", (), self.token_gap
            yield from (("tokens", [key], n) for key, n in self.tokens.items())
            for name in _GENERATOR_COUNTS:
                yield name, (), counts[name]
            size = sum(each.prefix_cache_bytes for each in statistics)
            yield "prefix_cache_bytes", (), size

    def add_failure(self, reason: str, seconds: float) -> None:
        self.refusals[reason] += 1
        self.failure_seconds += seconds
        self.last_request_at = time.monotonic()

    def add_progress(self, stats: GenerationStats) -> None:
        for seconds in stats.first_token_seconds:
            self.first_token.observe(seconds)
        for seconds in stats.token_gaps:
            self.token_gap.observe(seconds)
        generated = len(stats.first_token_seconds) + len(stats.token_gaps)
        if stats.is_first:
            self.tokens["prompt"] += stats.prompt_tokens
        if stats.is_last:
            self.tokens["cached"] += stats.cached_tokens
        self.tokens["completion"] += generated
        if self.tokens["completion"] % _TOKENS_PER_FOLD < generated:
            self.fold()

    def set_placement(self, placement: Placement) -> None:
        self.provider = placement.provider
        if placement.fallback_reason:
            self.fallbacks["model"] += 1


class Metrics(Collector):
    def __init__(self) -> None:
        self._versions = weakref.WeakValueDictionary[tuple[str, str], VersionMetrics]()
        # This counts requests that reached no model. The names in them must not become
        # labels.
        self.unrouted_refusals = _no_refusals()
        # The key is the model and the outcome.
        self.reloads = Counter[tuple[str, str]]()
        self.frontends = 1
        self.frontend_restarts = 0
        # This adds what the other front ends have recorded. Await it before reading.
        self.refresh: Callable[[], Awaitable[object]] = lambda: asyncio.sleep(0)

    def of(self, model: str, version: str | None) -> VersionMetrics:
        return self._versions.setdefault((model, version or ""), VersionMetrics())

    def collect(self) -> Iterator[Metric]:
        families = {
            name: kind(f"openvino_{name}", meaning, labels=[*_VERSION, *labels])
            for kind, table in _FAMILIES.items()
            for name, (meaning, *labels) in table.items()
        }
        for version, version_metrics in list(self._versions.items()):
            for name, labels, value in version_metrics.series():
                if isinstance(value, Histogram):
                    value.add_to(families[name], [*version, *labels])
                else:
                    families[name].add_metric([*version, *labels], value)
        for reason, count in list(self.unrouted_refusals.items()):
            families["refusals"].add_metric(["", "", reason], count)
        meaning = "Attempts to load a version"
        labels = ["model", "outcome"]
        reloads = CounterMetricFamily("openvino_reloads", meaning, labels=labels)
        for key, count in list(self.reloads.items()):
            reloads.add_metric(key, count)
        yield from (*families.values(), reloads)
        meaning = "Bytes of the memory budget that requests and replies hold"
        held = memory_budget().used.total()
        yield GaugeMetricFamily("openvino_held_bytes", meaning, held)
        meaning = "Processes that take requests"
        yield GaugeMetricFamily("openvino_frontends", meaning, self.frontends)
        meaning = "Times that a front end was lost"
        lost = self.frontend_restarts
        yield CounterMetricFamily("openvino_frontend_restarts", meaning, lost)


@functools.cache
def metrics() -> Metrics:
    collector = Metrics()
    REGISTRY.register(collector)
    return collector
