"""The steps of a verification. Any of them may crash the process that runs it."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import LoadError
from ..core.tensors import Tensors
from ..engine.plan import (
    CPU_GRAPH,
    LARGE_WEIGHT_BYTES,
    OPTIONAL_GRAPH,
    ExecutionPlan,
    Sample,
)
from ..engine.sessions import Run, RunFailure
from ..graph import storage
from .batching.decision import unbatched_reason
from .dimensions import FreeDimensions
from .drift import drift_reason
from .growth import measure_growth
from .least_shapes import LeastShapes, may_be_empty
from .length_limits import find_length_limits
from .precision import rounding_of
from .preparation import prepare
from .probes import Probe, ProbeGenerator
from .reference import Original, Reference
from .request import VerifyRequest, expect_cpu_crash
from .tracing import Tracer
from .trials import (
    answers_any,
    choose_samples,
    compare,
    fallback_reason_of,
    known_fallback_reason,
    open_guarded,
)

_MAX_MEMORY_FACTOR = 1000


def _seconds_per_byte(run: Run, samples: Sequence[Sample]) -> float:
    """Returns the best rate of the samples, which has the least overhead in it."""
    rates = []
    for sample in samples:
        with contextlib.suppress(RunFailure, ZeroDivisionError):
            size = sum(array.nbytes for array in sample.inputs.values())
            started = time.monotonic()
            run(sample.inputs)
            rates.append((time.monotonic() - started) / size)
    return min(rates, default=0.0)


class GraphVerifier:
    """Writes a graph's prepared versions into `folder`, and plans how to serve it."""

    def __init__(
        self, request: VerifyRequest, folder: Path, stored: storage.StoredModel
    ) -> None:
        self._path = request.model
        self._tuning = request.tuning
        self._folder = folder
        self._request = request
        self._prepared = prepare(stored, folder, request.tuning.session)
        self._plan = self._prepared.plan
        findings = self._prepared.findings
        self._generator = ProbeGenerator(
            self._plan.signature, findings, request.shapes, self._plan.weight_bytes
        )
        if self._tuning.use_openvino:
            self._plan.fallback_reason = known_fallback_reason(request, findings)
        self._tracer = Tracer(self._prepared.graph, folder, self._tuning.threads)
        self._dimensions = FreeDimensions(self._plan.signature, self._generator)
        self._cpu: Reference | None = None
        self._probes: list[Probe] = []

    def run(self) -> ExecutionPlan:
        plan = self._plan
        tuning = self._tuning
        tries_openvino = tuning.use_openvino and not plan.fallback_reason
        serving: Run | None = None
        if tuning.verify:
            self._try_cpu()
        if tries_openvino:
            serving = self._try_openvino(self._explore_shapes())
        if serving is None:
            expect_cpu_crash(self._request, self._folder)
            serving = self._cpu or self._try_cpu()
        if tuning.max_batch_size or tuning.checks_rows:
            plan.unbatched_reason = unbatched_reason(
                self._prepared, self._generator, serving, self._tracer
            )
        if not plan.unbatched_reason:
            plan.seconds_per_byte = _seconds_per_byte(serving, plan.samples)
        self._find_bounds()
        return plan

    def _find_bounds(self) -> None:
        """Note in the plan how long a request may be, and how much memory it takes."""
        plan = self._plan
        graph = self._prepared.graph
        expect_cpu_crash(self._request, self._folder)
        if self._generator.size and not plan.guards.control_inputs:
            plan.guards.length_limits = find_length_limits(
                graph, self._dimensions, self._folder
            )
        # Such models get a process of their own, whose memory is watched.
        if plan.unbounded_reason or plan.weight_bytes >= LARGE_WEIGHT_BYTES:
            return
        growth = measure_growth(graph, self._generator, self._tracer)
        if growth.is_superlinear or growth.factor > _MAX_MEMORY_FACTOR:
            plan.unbounded_reason = "its tensors can grow far larger than its inputs"
        if not growth.is_superlinear:
            plan.memory_factor = growth.factor

    def _try_cpu(self) -> Reference:
        """Find the probes that the model takes, and check the answers to them."""
        plan = self._plan
        expect_cpu_crash(self._request, self._folder)
        cpu = self._open_reference(CPU_GRAPH)
        self._cpu = cpu
        plan.compile_seconds = max(plan.compile_seconds, cpu.compile_seconds)
        self._add_probes(cpu, self._generator.accepted_by(cpu))
        plan.samples = choose_samples(self._probes)
        self._compare_with_original()
        return cpu

    def _add_probes(self, cpu: Reference, probes: list[Probe]) -> None:
        """A probe is of use only if the CPU provider agrees with itself on it."""
        for probe in probes:
            if difference := cpu.inconsistency(self._plan, probe):
                self._plan.cpu_fault = (
                    f"the CPU provider gives two answers to one request: {difference}"
                )
            else:
                self._probes.append(probe)

    def _open_reference(self, graph: str) -> Reference:
        try:
            return Reference(self._folder / graph, self._tuning)
        except RunFailure as failure:
            cause = self._plan.guards.failed_trap(str(failure)) or failure
            raise LoadError(f"ONNX Runtime cannot load {self._path}: {cause}") from None

    def _compare_with_original(self) -> None:
        plan = self._plan
        samples: list[Sample] = [*self._generator.cheapest(self._probes)]
        if plan.signature.optional_inputs:
            optional = self._open_reference(OPTIONAL_GRAPH)
            samples += self._generator.with_optional_inputs(optional)
        if not samples:
            return
        try:
            original = Original(self._path, self._prepared, self._folder, self._tuning)
        except RunFailure as failure:
            raise LoadError(
                f"ONNX Runtime cannot load {self._path}: {failure}"
            ) from None
        original.require_agreement(plan, samples)

    def _explore_shapes(self) -> list[Tensors]:
        """Add probes of the least shapes. Returns some requests of invalid shapes."""
        plan = self._plan
        graph = self._prepared.graph
        if not self._cpu:
            return []
        if not self._probes:
            # Nothing shows which shapes are valid, so each is tried when it comes.
            plan.guards.screened |= bool(plan.guards.resizable_inputs)
            return []
        watched = may_be_empty(graph) - self._prepared.findings.sized_by_data
        runs = (self._cpu, self._tracer)
        shapes = LeastShapes(self._dimensions, self._generator, watched, runs)
        self._add_probes(self._cpu, shapes.search(self._probes, plan.guards))
        return list(shapes.invalid_neighbours())

    def _allow_only_rounding(self) -> None:
        plan = self._plan
        rounding = rounding_of(self._prepared.graph)
        if plan.largest_difference <= rounding:
            plan.tolerance = replace(plan.tolerance, relative=rounding)
        else:
            plan.fallback_reason = plan.fallback_reason or drift_reason(
                f"by {plan.largest_difference:.1%}"
            )

    def _try_openvino(self, invalid: list[Tensors]) -> Run | None:
        """Returns how to run the model on OpenVINO, or notes in the plan why not."""
        plan = self._plan
        tuning = self._tuning
        threads = tuning.threads // tuning.instances(plan.weight_bytes)
        try:
            openvino = open_guarded(self._prepared, self._folder, tuning, threads)
            if self._cpu:
                compare(plan, self._probes, self._cpu, openvino)
                if plan.tolerance.overall and not tuning.accepts_drift:
                    self._allow_only_rounding()
                if not plan.fallback_reason:
                    plan.guards.screened |= answers_any(openvino, invalid, plan.samples)
            else:
                plan.samples = choose_samples(self._generator.accepted_by(openvino))
        except RunFailure as failure:
            plan.fallback_reason = fallback_reason_of(failure)
        return None if plan.fallback_reason else openvino
