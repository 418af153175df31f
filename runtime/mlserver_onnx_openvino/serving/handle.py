"""The single entry point from any transport to a loaded model."""

import contextlib
import logging
import time
from collections.abc import AsyncGenerator
from typing import Protocol

from ..backends.base import Backend
from ..config.model_info import ModelKind
from ..config.settings import ModelOptions
from ..core.errors import Overloaded
from ..core.logs import logger
from ..core.messages import GenerationStats, InferRequest, InferResult, Placement
from ..core.resources import available_cpus
from ..core.threads import WorkerThreads
from ..protocols.interface import ModelInterface
from . import spans
from .admission import AdmissionController, Permit, Usage
from .metrics import VersionMetrics, metrics

_MAX_CODEC_THREADS = 4
_REQUESTS_PER_FOLD = 512
# An unloaded version waits this long, plus its `timeout`, for its last requests.
_CLOSE_SECONDS = 60
# A generator waits longer, as a long text takes many minutes while its caller watches.
_GENERATOR_CLOSE_SECONDS = 3600


class HandleWatcher(Protocol):
    """Keeps a handle in step with its version's handles in the other front ends."""

    def on_fallback(self, placement: Placement) -> None: ...

    async def on_close(self) -> None: ...


class ModelHandle:
    """One loaded version of a model. It takes decoded requests and returns arrays.

    All its methods are called on the event loop:

        with handle.acquire(size) as permit:
            result = await handle.infer(request, permit)

    The handle admits the request, passes it to the backend, and records its metrics.
    It knows nothing of the transport, which decodes before and encodes after.
    """

    def __init__(
        self,
        interface: ModelInterface,
        backend: Backend,
        options: ModelOptions,
        shared: tuple[Usage, VersionMetrics] | None = None,
    ) -> None:
        """Another front end passes `shared`, to count together with the main process's
        handle.
        """
        self.interface = interface
        self.backend = backend
        self.watcher: HandleWatcher | None = None
        usage, series = shared or (
            None,
            metrics().of(interface.name, interface.version),
        )
        self.options = options
        self.timeout = options.timeout
        self.placement = backend.info.placement
        # How log lines name this version.
        self.label = f"model={interface.name!r} version={interface.version or '-'}"
        self._log_all = options.log_requests or logger.isEnabledFor(logging.DEBUG)
        self.kind = backend.info.kind
        # A generator keeps callers' prompts apart, and an ensemble may call one.
        self.needs_caller = self.kind in (ModelKind.GENERATOR, ModelKind.ENSEMBLE)
        self.admission = AdmissionController(
            options.max_queue, backend.info.concurrency, usage
        )
        # Transports use these threads to decode and encode what is too large for the
        # event loop.
        self.threads = WorkerThreads(min(available_cpus(), _MAX_CODEC_THREADS))
        self.metrics = series
        self._requests = 0
        self.metrics.admissions.add(self.admission)
        self.metrics.backends.add(backend)
        self.metrics.set_placement(self.placement)
        self.metrics.kind = self.kind

    def problem(self) -> str | None:
        return self.backend.problem()

    def reserve(self) -> Permit:
        """Returns a permit for a request that has yet to be read, or raises
        `Overloaded`.
        """
        self._requests += 1
        if not self._requests % _REQUESTS_PER_FOLD:
            self.metrics.fold()
        return Permit(self.admission)

    def acquire(self, size: int = 0) -> Permit:
        """Admit a request of `size` bytes to the queue, or raise `Overloaded`."""
        permit = self.reserve()
        try:
            permit.charge(size)
        except Overloaded:
            permit.release()
            raise
        permit.enter_queue()
        return permit

    async def infer(self, request: InferRequest, permit: Permit) -> InferResult:
        permit.charge(request.size)
        request.hold = permit.hold
        result = await self.backend.infer(request)
        self._record(request, result)
        return result

    async def stream(
        self, request: InferRequest, permit: Permit
    ) -> AsyncGenerator[InferResult, None]:
        """Works like `infer`, but yields each part of the result as soon as it is
        ready.
        """
        permit.charge(request.size)
        request.hold = permit.hold
        async with contextlib.aclosing(self.backend.stream(request)) as parts:
            async for part in parts:
                self._record(request, part)
                yield part

    def report_success(self, result: InferResult, permit: Permit) -> None:
        """Call this once the reply is encoded, with the last part of a stream."""
        now = time.monotonic()
        self.metrics.last_request_at = now
        self.metrics.success.observe(now - permit.acquired_at)
        if self._log_all:
            logger.info(
                "%s status=200 queued=%.1fms run=%.1fms total=%.1fms%s",
                self.label,
                result.queued_seconds * 1000,
                result.run_seconds * 1000,
                (now - permit.acquired_at) * 1000,
                _token_counts(result.generation) if result.generation else "",
            )

    async def close(self) -> None:
        """Wait for the requests that were admitted."""
        if self.watcher:
            await self.watcher.on_close()
        seconds = _CLOSE_SECONDS
        if self.kind is ModelKind.GENERATOR:
            seconds = _GENERATOR_CLOSE_SECONDS
        await self.admission.wait_until_empty(self.timeout + seconds)
        self.metrics.backends.discard(self.backend)
        self.threads.close()

    def _record(self, request: InferRequest, result: InferResult) -> None:
        series = self.metrics
        stats = result.generation
        if stats is None or stats.is_last:
            series.queue.observe(result.queued_seconds)
            series.inference.observe(result.run_seconds)
            if spans.tracer:
                spans.add_spans(self.interface, request, result)
        # A request that had several runs knows only their total time.
        seconds = result.run_seconds / (len(result.batch_rows) or 1)
        if stats and stats.token_gaps:
            seconds = sum(stats.token_gaps) / len(stats.token_gaps)
        for rows in result.batch_rows:
            series.batch.observe(rows)
            runs = series.runs[rows]
            runs[0] += 1
            runs[1] += seconds
        if stats:
            series.add_progress(stats)
        if result.diverted:
            series.fallbacks["request"] += 1
        if result.placement.fallback_reason:
            self.note_fallback(result.placement)

    def note_fallback(self, placement: Placement) -> None:
        """Records that a request has moved the model off OpenVINO, and tells all front
        ends.
        """
        if placement.fallback_reason and not self.placement.fallback_reason:
            self.placement = placement
            self.metrics.set_placement(placement)
            self.backend.fall_back(placement.fallback_reason)
            if self.watcher:
                self.watcher.on_fallback(placement)


def _token_counts(stats: GenerationStats) -> str:
    return (
        f" prompt_tokens={stats.prompt_tokens}"
        f" completion_tokens={stats.completion_tokens}"
    )
