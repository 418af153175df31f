"""Our Prometheus metrics. Only a loaded model's name and version become labels.

They are plain numbers that are read at each scrape: the library's own classes take a
lock for every update, which would add a fifth to the cost of a small request.
"""

import functools
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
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

from ..core.errors import REASONS
from ..core.messages import CPU, OPENVINO, Backend, Placement, Progress
from ..core.tensors import Array
from .admission import AdmissionController
from .memory import memory_budget

_VERSION = ["model", "version"]
_SECONDS = (
    *(0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
)
_ROWS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
_TOKENS_A_FOLD = 4096


class Histogram:
    """`observe` only appends to a list, from any thread. `fold` does the counting."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._lock = bounds, threading.Lock()
        self._counts, self._sum = np.zeros(len(bounds) + 1, int), 0.0
        self._values: list[float] = []
        self.observe = self._values.append

    def fold(self) -> None:
        with self._lock:
            values = self._values[:]
            del self._values[: len(values)]
            self._counts += count_in_buckets(self._bounds, values)
            self._sum += sum(values)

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
    """A series that starts above 0 shows no increase, and so raises no alert."""
    return Counter(dict.fromkeys(REASONS, 0))


class VersionMetrics:
    """The series of one model version.

    A reload keeps them, and they disappear when no handle refers to them any more.
    """

    def __init__(self) -> None:
        self.queue, self.inference = Histogram(_SECONDS), Histogram(_SECONDS)
        self.decode, self.encode = Histogram(_SECONDS), Histogram(_SECONDS)
        self.batch = Histogram(_ROWS)
        # Only a model that generates text has the next three.
        self.generates = False
        self.first_token, self.token_gap = Histogram(_SECONDS), Histogram(_SECONDS)
        self.tokens = Counter[str](prompt=0, completion=0)
        # There are two while a replaced handle finishes its requests.
        self.admissions = weakref.WeakSet[AdmissionController]()
        self.backends = weakref.WeakSet[Backend]()
        self.provider = OPENVINO
        self.refusals = _no_refusals()
        # The next four are for Triton's statistics. `runs` has the count and the
        # seconds of the runs of each number of rows.
        self.success = Histogram(())
        self.failure_seconds = self.last_request_at = 0.0
        self.runs = defaultdict[int, list[float]](lambda: [0, 0.0])
        self.fallbacks = Counter[str](request=0, model=0)

    def fold(self) -> None:
        """Call this now and then, so that memory is bounded even without scrapes."""
        for series in (
            self.queue,
            self.inference,
            self.decode,
            self.encode,
            self.batch,
            self.success,
            self.first_token,
            self.token_gap,
        ):
            series.fold()

    def add_failure(self, reason: str, seconds: float) -> None:
        self.refusals[reason] += 1
        self.failure_seconds += seconds
        self.last_request_at = time.monotonic()

    def add_progress(self, progress: Progress) -> None:
        for seconds in progress.first_token_seconds:
            self.first_token.observe(seconds)
        for seconds in progress.token_gaps:
            self.token_gap.observe(seconds)
        made = len(progress.first_token_seconds) + len(progress.token_gaps)
        self.tokens["prompt"] += progress.prompt_tokens * progress.is_first
        self.tokens["completion"] += made
        if self.tokens["completion"] % _TOKENS_A_FOLD < made:
            self.fold()

    def set_placement(self, placement: Placement) -> None:
        self.provider = placement.provider
        self.fallbacks["model"] += bool(placement.fallback_reason)


class Metrics(Collector):
    def __init__(self) -> None:
        self._versions = weakref.WeakValueDictionary[tuple[str, str], VersionMetrics]()
        # For requests that reached no model. The names in them must not become labels.
        self.unrouted_refusals = _no_refusals()
        # By model and outcome.
        self.reloads = Counter[tuple[str, str]]()

    def of(self, model: str, version: str | None) -> VersionMetrics:
        return self._versions.setdefault((model, version or ""), VersionMetrics())

    def collect(self) -> Iterator[Metric]:
        def family(kind: Any, name: str, meaning: str, *labels: str) -> Any:
            return kind(f"openvino_{name}", meaning, labels=[*_VERSION, *labels])

        histogram = functools.partial(family, HistogramMetricFamily)
        gauge = functools.partial(family, GaugeMetricFamily)
        counter = functools.partial(family, CounterMetricFamily)
        queue = histogram("queue_seconds", "Time that a request waited for an instance")
        inference = histogram("inference_seconds", "Time of a request's run")
        codec = histogram("codec_seconds", "Time to decode or to encode", "direction")
        batch = histogram("batch_rows", "Rows in a run")
        first_token = histogram(
            "time_to_first_token_seconds", "Time from a request to its first token"
        )
        token_gap = histogram(
            "time_between_tokens_seconds", "Time from one token of a text to the next"
        )
        tokens = counter("tokens", "Tokens that were read or generated", "kind")
        preemptions = counter("preemptions", "Texts that were paused for lack of cache")
        in_flight = gauge("requests_in_flight", "Requests admitted and not answered")
        depth = gauge("queue_depth", "Requests that wait for an instance")
        events = {
            "batch_reruns": counter(
                "batch_reruns", "Batches that were run again singly"
            ),
            "restarts": counter("restarts", "Times that the model's process was lost"),
        }
        provider = gauge("model_provider", "1 for the provider in use", "provider")
        refusals = counter("refusals", "Requests that got no result", "reason")
        fallbacks = counter("fallbacks", "Hand-overs to the CPU provider", "scope")
        reloads = CounterMetricFamily(
            "openvino_reloads",
            "Attempts to load a version",
            labels=["model", "outcome"],
        )
        for labels, version in list(self._versions.items()):
            version.queue.add_to(queue, labels)
            version.inference.add_to(inference, labels)
            version.decode.add_to(codec, [*labels, "decode"])
            version.encode.add_to(codec, [*labels, "encode"])
            version.batch.add_to(batch, labels)
            in_flight.add_metric(labels, sum(a.in_flight for a in version.admissions))
            found = [backend.statistics() for backend in list(version.backends)]
            depth.add_metric(labels, sum(each.queued for each in found))
            for event, series in events.items():
                series.add_metric(labels, sum(each.counts[event] for each in found))
            if version.generates:
                version.first_token.add_to(first_token, labels)
                version.token_gap.add_to(token_gap, labels)
                for kind, count in version.tokens.items():
                    tokens.add_metric([*labels, kind], count)
                count = sum(each.counts["preemptions"] for each in found)
                preemptions.add_metric(labels, count)
            for name in (OPENVINO, CPU):
                provider.add_metric([*labels, name], name == version.provider)
            for reason, count in list(version.refusals.items()):
                refusals.add_metric([*labels, reason], count)
            for scope, count in version.fallbacks.items():
                fallbacks.add_metric([*labels, scope], count)
        for reason, count in list(self.unrouted_refusals.items()):
            refusals.add_metric(["", "", reason], count)
        for labels, count in list(self.reloads.items()):
            reloads.add_metric(labels, count)
        yield from (queue, inference, codec, batch, in_flight, provider)
        yield from (refusals, fallbacks, reloads, depth, *events.values())
        yield from (first_token, token_gap, tokens, preemptions)
        meaning = "Bytes of the memory budget that requests and replies hold"
        yield GaugeMetricFamily("openvino_held_bytes", meaning, memory_budget().used)


@functools.cache
def metrics() -> Metrics:
    collector = Metrics()
    REGISTRY.register(collector)
    return collector
