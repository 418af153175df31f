"""Publishes the main process's models to the other front ends."""

from dataclasses import replace
from typing import Protocol

from ..backends.base import Backend
from ..backends.configured import ConfiguredBackend
from ..backends.local import LocalBackend
from ..backends.remote.backend import RemoteBackend
from ..backends.spec import ModelSpec
from ..config.model_info import ModelInfo, ModelKind
from ..core.errors import Unavailable
from ..core.messages import InferRequest, InferResult, Placement, Statistics
from ..core.threads import run_detached
from ..engine.plan import LARGE_WEIGHT_BYTES
from ..serving.handle import ModelHandle
from ..transports.context import EventHeaders
from .messages import BackendRoute, ModelDescriptor


class _Absent(Backend):
    """A placeholder for a backend that stays in this process, when it is pickled."""

    def __init__(self, info: ModelInfo) -> None:
        self.info = info

    def statistics(self) -> Statistics:
        return Statistics()

    async def close(self) -> None:
        """It holds nothing."""

    async def infer(self, request: InferRequest) -> InferResult:
        raise Unavailable("the model is in another process")


class FrontEndGroup(Protocol):
    def announce_fallback(self, number: int, placement: Placement) -> None: ...

    async def withdraw(self, published: "PublishedModel") -> None: ...


class PublishedModel:
    """A handle of the main process that the front ends know, and the watcher of that
    handle.
    """

    def __init__(
        self,
        number: int,
        handle: ModelHandle,
        headers: EventHeaders,
        audience: FrontEndGroup,
    ) -> None:
        self.number = number
        self.handle = handle
        self._audience = audience
        self.backend = handle.backend
        configured = None
        if isinstance(outer := handle.backend, ConfiguredBackend):
            self.backend = outer.inner
            configured = outer.around(_Absent(outer.inner.info))
        self.descriptor = ModelDescriptor(
            number,
            handle.interface,
            handle.options,
            self._route(),
            configured,
            headers,
            handle.admission.usage,
            handle.metrics.queued_at_copies,
        )
        self.is_small = isinstance(self.backend, LocalBackend) or (
            isinstance(self.backend, RemoteBackend)
            and self.backend.weight_bytes < LARGE_WEIGHT_BYTES
        )
        handle.watcher = self

    def on_fallback(self, placement: Placement) -> None:
        self._audience.announce_fallback(self.number, placement)

    async def on_close(self) -> None:
        await self._audience.withdraw(self)

    async def spec_for_copy(self) -> ModelSpec:
        """Returns the spec for a copy with one instance, of the size of the main
        process's own.
        """
        assert isinstance(self.backend, LocalBackend) and self.backend.source
        spec = await run_detached(self.backend.source.spec)
        threads = spec.tuning.threads // self.backend.info.instances
        tuning = replace(spec.tuning, threads=threads, cpus=threads, chosen_instances=1)
        reason = self.handle.placement.fallback_reason
        plan = replace(spec.verification.plan, fallback_reason=reason)
        return replace(
            spec, tuning=tuning, verification=replace(spec.verification, plan=plan)
        )

    def _route(self) -> BackendRoute:
        backend = self.backend
        options = self.handle.options
        if isinstance(backend, RemoteBackend) and backend.process_count == 1:
            return BackendRoute.DIRECT
        # A pipeline may have state, and these settings limit what runs at a time. So
        # both rule out copies.
        is_bounded = options.instances or options.threads or options.provider_options
        is_single = (
            is_bounded
            or options.optimize_for == "latency"
            or backend.info.kind is not ModelKind.GRAPH
        )
        is_on_cpu = backend.info.placement.device == "CPU"
        if isinstance(backend, LocalBackend) and is_on_cpu and not is_single:
            return BackendRoute.COPY
        return BackendRoute.MAIN_PROCESS
