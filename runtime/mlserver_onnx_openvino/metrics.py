"""Our Prometheus metrics. Only a loaded model's name and version become labels."""

import collections
import functools
import os
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from .messages import CPU, OPENVINO, Placement

_VERSION = ("model", "version")
_SECONDS = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS_BUCKETS = (*_SECONDS, 1, 2.5, 5, 10, 30)
_ROWS_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Families:
    def __init__(self) -> None:
        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(
                f"openvino_{name}_seconds",
                meaning,
                [*_VERSION, *labels],
                buckets=_SECONDS_BUCKETS,
            )

        self.queue = seconds("queue", "Time that a request waited for a lane")
        self.inference = seconds("inference", "Time of the run that held a request")
        self.codec = seconds("codec", "Time to decode or to encode", "direction")
        self.batch = Histogram(
            "openvino_batch_rows", "Rows in a run", _VERSION, buckets=_ROWS_BUCKETS
        )
        self.depth = Gauge(
            "openvino_queue_depth",
            "Requests that wait for a lane",
            _VERSION,
            multiprocess_mode="livesum",
        )
        self.in_flight = Gauge(
            "openvino_requests_in_flight",
            "Requests that are admitted and not yet answered",
            _VERSION,
            multiprocess_mode="livesum",
        )
        self.provider = Gauge(
            "openvino_model_provider",
            "1 for the provider that serves a loaded version",
            [*_VERSION, "provider"],
            multiprocess_mode="livemax",
        )
        self.refusals = Counter(
            "openvino_refusals", "Requests that got no result", [*_VERSION, "reason"]
        )
        self.fallbacks = Counter(
            "openvino_fallbacks",
            "Requests, or whole versions, that were handed to the CPU provider",
            [*_VERSION, "scope"],
        )
        self.reloads = Counter(
            "openvino_reloads",
            "Attempts to load a version, or to load it again",
            ["model", "outcome"],
        )


@functools.cache
def families() -> Families:
    """Made on first use: with workers, MLServer has to choose their storage first."""
    return Families()


def count_refusal_without_model(reason: str) -> None:
    """The name in such a request is the caller's invention, so it is no label."""
    families().refusals.labels("", "", reason).inc()


# A version and its replacement share their series while both are loaded.
_holders: collections.Counter[tuple[Any, tuple[str, ...]]] = collections.Counter()


class VersionMetrics:
    """The series of one loaded version."""

    def __init__(self, model: str, version: str | None) -> None:
        self._labels = (model, version or "")
        self._held: dict[tuple[Any, tuple[str, ...]], Any] = {}
        self._all = every = families()
        self.queue = self._series(every.queue)
        self.inference = self._series(every.inference)
        self.decode = self._series(every.codec, "decode")
        self.encode = self._series(every.codec, "encode")
        self.batch = self._series(every.batch)
        self.depth = self._series(every.depth)
        self.in_flight = self._series(every.in_flight)
        self.diverted = self._series(every.fallbacks, "request")

    def refused(self, reason: str) -> None:
        self._series(self._all.refusals, reason).inc()

    def placed(self, placement: Placement) -> None:
        for provider in (OPENVINO, CPU):
            self._series(self._all.provider, provider).set(
                provider == placement.provider
            )
        if placement.fallback_reason:
            self._series(self._all.fallbacks, "model").inc()

    def close(self) -> None:
        for key, series in self._held.items():
            _holders[key] -= 1
            if not _holders[key]:
                del _holders[key]
                family, labels = key
                if family is self._all.provider:
                    series.set(0)
                # With workers the series live in files, from which none can be removed.
                if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
                    family.remove(*labels)
        self._held = {}

    def _series(self, family: Any, *more: str) -> Any:
        key = (family, (*self._labels, *more))
        if key not in self._held:
            self._held[key] = family.labels(*key[1])
            _holders[key] += 1
        return self._held[key]
