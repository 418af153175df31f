"""Records our requests in MLServer's own model, REST and gRPC metrics.

Updating those one request at a time would be a tenth of a small request's cost, so
observations are buffered until there are enough of them, or until the next scrape.
"""

import bisect
import functools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import mlserver.metrics.prometheus
from mlserver import MLServer
from mlserver.grpc.interceptors import PromServerInterceptor
from prometheus_client import REGISTRY, Summary
from starlette_exporter import PrometheusMiddleware

from ..serving.metrics import metrics
from ..transports.grpc.inference import SERVICE
from .patching import around

_BUFFER_SIZE = 128
_Flush = Callable[[Any, list[float]], None]


class MetricsBuffer:
    """The event loop adds observations. It and the thread of a scrape flush them."""

    def __init__(self, server: MLServer) -> None:
        self._server = server
        self._buffer: deque[tuple[_Flush, Any, float]] = deque()
        self._lock = threading.Lock()
        self.rest_in_progress = self._rest_in_progress_flushed = 0
        no_app: Any = None
        prefix = server._settings.metrics_rest_server_prefix
        # All instances of the middleware share their metrics.
        self._rest = PrometheusMiddleware(no_app, prefix=prefix)

        @around(mlserver.metrics.prometheus, "generate_latest")
        def scrape(original: Any, registry: Any) -> Any:
            self._flush()
            # With workers, each scrape has a new registry that knows only their files.
            if registry is not REGISTRY:
                registry.register(metrics())
            return original(registry)

    def model(self, name: str, version: str | None, ok: bool, seconds: float) -> None:
        self._add(self._flush_model, (name, version, ok), seconds)

    def rest(self, route: str, status: int, seconds: float) -> None:
        self._add(self._flush_rest, (route, status), seconds)

    def grpc(self, code: str, seconds: float) -> None:
        self._add(self._flush_grpc, code, seconds)

    def _add(self, flush: _Flush, key: Any, seconds: float) -> None:
        self._buffer.append((flush, key, seconds))
        if len(self._buffer) > _BUFFER_SIZE:
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            groups = defaultdict(list)
            for _ in range(len(self._buffer)):
                flush, key, seconds = self._buffer.popleft()
                groups[flush, key].append(seconds)
            for (flush, key), times in groups.items():
                flush(key, times)
            change = self.rest_in_progress - self._rest_in_progress_flushed
            self._rest.requests_in_progress.labels("POST", "mlserver").inc(change)
            self._rest_in_progress_flushed += change

    def _flush_model(
        self, key: tuple[str, str | None, bool], times: list[float]
    ) -> None:
        plane, (*labels, ok) = self._server._data_plane, key
        plane._ModelInferRequestSuccess.labels(*labels).inc(len(times) if ok else 0)
        plane._ModelInferRequestFailure.labels(*labels).inc(0 if ok else len(times))
        _observe(plane._ModelInferRequestDuration.labels(*labels), times)

    def _flush_rest(self, key: tuple[str, int], times: list[float]) -> None:
        labels = ("POST", *key, "mlserver")
        self._rest.request_count.labels(*labels).inc(len(times))
        _observe(self._rest.request_time.labels(*labels), times)

    def _flush_grpc(self, code: str, times: list[float]) -> None:
        labels = ("UNARY", SERVICE, "ModelInfer")
        for interceptor in self._server._grpc_server._interceptors:
            if isinstance(interceptor, PromServerInterceptor):
                inner: Any = interceptor._interceptor
                started = inner._metrics["grpc_server_started_counter"]
                started.labels(*labels).inc(len(times))
                handled = inner._grpc_server_handled_total_counter
                handled.labels(*labels, code).inc(len(times))
                timing = inner._metrics["grpc_server_handled_histogram"]
                _observe(timing.labels(*labels), times)


def _observe(series: Any, times: list[float]) -> None:
    """As `observe` on a histogram or a summary, for many values at once."""
    series._sum.inc(sum(times))
    if isinstance(series, Summary):
        series._count.inc(len(times))
        return
    bucket_of = functools.partial(bisect.bisect_left, series._upper_bounds)
    for bucket, count in Counter(map(bucket_of, times)).items():
        series._buckets[bucket].inc(count)
