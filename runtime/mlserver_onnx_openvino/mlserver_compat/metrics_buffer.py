"""Records our requests in MLServer's own model, REST and gRPC metrics.

Updating those one request at a time would be a tenth of a small request's cost, so
observations are buffered until there are enough of them, or until the next scrape.
"""

import asyncio
import threading
from collections import defaultdict
from typing import Any

import mlserver.metrics.prometheus
from mlserver import MLServer
from mlserver.grpc.interceptors import PromServerInterceptor
from prometheus_client import REGISTRY, Summary
from starlette_exporter import PrometheusMiddleware

from ..serving.metrics import count_in_buckets, metrics
from ..serving.shared_counters import FixedCounter, SharedCounter
from ..transports.context import STREAMED, RequestKey
from ..transports.grpc.inference import SERVICE
from .patching import around

# The buffer is flushed when this many observations have the same labels.
_BUFFER_SIZE = 512


class MetricsBuffer:
    """The event loop adds observations. It and the thread of a scrape flush them."""

    def __init__(self, server: MLServer) -> None:
        self._server = server
        self._buffer = defaultdict[RequestKey, list[float]](list)
        self._lock = threading.Lock()
        self.rest_in_progress = 0
        self._rest_in_progress_flushed = 0
        no_app: Any = None
        prefix = server._settings.metrics_rest_server_prefix
        # All instances of the middleware share their metrics.
        self._rest = PrometheusMiddleware(no_app, prefix=prefix)

        loop = asyncio.get_running_loop()

        async def refresh() -> None:
            await metrics().refresh()

        @around(mlserver.metrics.prometheus, "generate_latest")
        def scrape(original: Any, registry: Any) -> Any:
            if metrics().frontends > 1:
                asyncio.run_coroutine_threadsafe(refresh(), loop).result()
            self._flush()
            # With workers, each scrape has a new registry that knows only their files.
            if registry is not REGISTRY:
                registry.register(metrics())
            return original(registry)

    def record(self, key: RequestKey, *seconds: float) -> None:
        with self._lock:
            times = self._buffer[key]
            times += seconds
        if len(times) >= _BUFFER_SIZE:
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            while self._buffer:
                (route, status, name, version), times = self._buffer.popitem()
                if route:
                    self._flush_rest(route, status, times)
                elif route != STREAMED:
                    self._flush_grpc(status, times)
                if name:
                    self._flush_model(name, version, status in (200, "OK"), times)
            elsewhere = SharedCounter(FixedCounter.REST_REQUESTS).total()
            change = self.rest_in_progress + elsewhere - self._rest_in_progress_flushed
            self._rest.requests_in_progress.labels("POST", "mlserver").inc(change)
            self._rest_in_progress_flushed += change

    def _flush_model(
        self, name: str, version: str | None, ok: bool, times: list[float]
    ) -> None:
        plane = self._server._data_plane
        labels = (name, version)
        plane._ModelInferRequestSuccess.labels(*labels).inc(len(times) if ok else 0)
        plane._ModelInferRequestFailure.labels(*labels).inc(0 if ok else len(times))
        _observe(plane._ModelInferRequestDuration.labels(*labels), times)

    def _flush_rest(self, route: str, status: int | str, times: list[float]) -> None:
        labels = ("POST", route, status, "mlserver")
        self._rest.request_count.labels(*labels).inc(len(times))
        _observe(self._rest.request_time.labels(*labels), times)

    def _flush_grpc(self, code: int | str, times: list[float]) -> None:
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
    """Does what `observe` does on a histogram or a summary, for many values."""
    series._sum.inc(sum(times))
    if isinstance(series, Summary):
        series._count.inc(len(times))
        return
    counts = count_in_buckets(series._upper_bounds[:-1], times).tolist()
    for bucket, count in zip(series._buckets, counts, strict=True):
        if count:
            bucket.inc(count)
