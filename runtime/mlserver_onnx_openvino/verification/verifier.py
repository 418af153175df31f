"""The steps of a verification. Any of them may crash the process that runs it."""

import pickle
from pathlib import Path

from ..core.errors import LoadError
from ..core.tensors import Tensors
from ..engine.plan import (
    CPU_GRAPH,
    LARGE_WEIGHT_BYTES,
    OPENVINO_GRAPH,
    OPTIONAL_GRAPH,
    ExecutionPlan,
    Sample,
)
from ..engine.sessions import (
    CANARY,
    Assignment,
    Run,
    RunFailure,
    has_openvino,
    open_openvino,
    openvino_devices,
)
from .batching.decision import unbatched_reason
from .dimensions import FreeDimensions
from .growth import measure_growth
from .launcher import REQUEST_FILE, RESULT_FILE, OpenVINOCrashed, VerifyRequest
from .least_shapes import LeastShapes, may_be_empty
from .length_limits import find_length_limits
from .preparation import prepare
from .probes import Probe, ProbeGenerator
from .reference import Original, Reference
from .tracing import Tracer
from .trials import answers_any, choose_samples, compare, run_guarded

_LARGEST_MEMORY_FACTOR = 1000


def verify_here(folder: Path) -> None:
    """Read the `VerifyRequest` in `folder`, and write the graphs and result there."""
    request: VerifyRequest = pickle.loads((folder / REQUEST_FILE).read_bytes())
    try:
        _require_device(request.tuning.session.device)
        _record(folder, _Verifier(request, folder).run())
    except LoadError as error:
        _record(folder, error)
    except OSError as error:
        _record(
            folder, LoadError(f"cannot prepare {request.model} in {folder}: {error}")
        )
    except Exception as error:
        _record(folder, LoadError(f"cannot verify {request.model}: {error!r:.500}"))


def _record(folder: Path, result: ExecutionPlan | LoadError) -> None:
    """Before a risky step, this says what holds if the step crashes the process."""
    draft = folder / "draft"
    draft.write_bytes(pickle.dumps(result))
    draft.replace(folder / RESULT_FILE)


def _require_device(wanted: str) -> None:
    """ONNX Runtime would take the CPU provider for a missing device, silently."""
    if wanted == "CPU":
        return
    devices = openvino_devices()
    if not {wanted, f"{wanted}.0", wanted.removesuffix(".0")} & set(devices):
        raise LoadError(
            f"device {wanted} is not on this machine; OpenVINO has {devices}"
        )


class _Verifier:
    def __init__(self, request: VerifyRequest, folder: Path) -> None:
        self._path, self._tuning, self._folder = request.model, request.tuning, folder
        self._prepared = prepare(request.model, folder, request.tuning.session)
        self._plan, findings = self._prepared.plan, self._prepared.findings
        self._generator = ProbeGenerator(
            self._plan.signature, findings, request.shapes, self._plan.weight_bytes
        )
        if self._tuning.use_openvino:
            missing = "this installation of ONNX Runtime has no OpenVINO provider"
            self._plan.fallback_reason = (
                request.fallback_reason or findings.fallback_reason
                if has_openvino()
                else missing
            )
        self._tracer = Tracer(self._prepared.graph, folder, self._tuning.threads)
        self._dimensions = FreeDimensions(self._plan.signature, self._generator)
        self._cpu: Reference | None = None
        self._probes: list[Probe] = []

    def run(self) -> ExecutionPlan:
        plan, tuning = self._plan, self._tuning
        tries_openvino = tuning.use_openvino and not plan.fallback_reason
        serving: Run | None = None
        if tuning.verify:
            self._try_cpu()
        if tries_openvino:
            serving = self._try_openvino(self._explore_shapes())
        if serving is None:
            self._expect_cpu_crash()
            serving = self._cpu or self._try_cpu()
        if tuning.max_batch_size or (
            tuning.checks_rows and "input_ids" in plan.signature.input_names
        ):
            plan.unbatched_reason = unbatched_reason(
                self._prepared, self._generator, serving, self._tracer
            )
        self._find_bounds()
        return plan

    def _find_bounds(self) -> None:
        """Note in the plan how long a request may be, and how much memory it takes."""
        plan, graph = self._plan, self._prepared.graph
        self._expect_cpu_crash()
        if self._generator.size and not plan.guards.control_inputs:
            plan.guards.length_limits = find_length_limits(
                graph, self._dimensions, self._folder
            )
        # Such models get a process of their own, whose memory is watched.
        if plan.unbounded_reason or plan.weight_bytes >= LARGE_WEIGHT_BYTES:
            return
        growth = measure_growth(graph, self._generator, self._tracer)
        if growth.is_superlinear or growth.factor > _LARGEST_MEMORY_FACTOR:
            plan.unbounded_reason = "its tensors can grow far larger than its inputs"
        if not growth.is_superlinear:
            plan.memory_factor = growth.factor

    def _expect_cpu_crash(self) -> None:
        error = LoadError(
            f"ONNX Runtime's CPU provider crashed on generated requests for "
            f"{self._path}. A real one could end the server, so it is not served"
        )
        _record(self._folder, error)

    def _try_cpu(self) -> Reference:
        """Find the probes that the model takes, and check the answers to them."""
        plan = self._plan
        self._expect_cpu_crash()
        self._cpu = cpu = self._open_reference(CPU_GRAPH)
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
        plan, graph = self._plan, self._prepared.graph
        if not self._cpu:
            return []
        if not self._probes:
            # Nothing shows which shapes are sound, so each is tried when it comes.
            plan.guards.screened |= bool(plan.guards.resizable_inputs)
            return []
        watched = may_be_empty(graph) - self._prepared.findings.sized_by_data
        runs = (self._cpu, self._tracer)
        shapes = LeastShapes(self._dimensions, self._generator, watched, runs)
        self._add_probes(self._cpu, shapes.search(self._probes, plan.guards))
        return list(shapes.invalid_neighbours())

    def _try_openvino(self, invalid: list[Tensors]) -> Run | None:
        """Returns how to run the model on OpenVINO, or notes in the plan why not."""
        plan, tuning = self._plan, self._tuning
        _record(self._folder, OpenVINOCrashed("OpenVINO crashed on the model"))
        try:
            threads = tuning.threads // tuning.instances(plan.weight_bytes)
            # The first session also loads the library, which is not the model's time.
            open_openvino(self._folder / CANARY, tuning.session, 1)
            session = open_openvino(
                self._folder / OPENVINO_GRAPH, tuning.session, threads
            )
            plan.compile_seconds = max(plan.compile_seconds, session.compile_seconds)
            openvino = run_guarded(session, plan.guards)
            plan.fallback_reason = self._note_assignment(session.assignment())
            if plan.fallback_reason:
                return None
            if self._cpu:
                compare(plan, self._probes, self._cpu, openvino)
                if not plan.fallback_reason:
                    plan.guards.screened |= answers_any(openvino, invalid, plan.samples)
            else:
                plan.samples = choose_samples(self._generator.accepted_by(openvino))
        except RunFailure as failure:
            plan.fallback_reason = f"OpenVINO cannot run the model: {failure}"
        return None if plan.fallback_reason else openvino

    def _note_assignment(self, nodes: Assignment) -> str | None:
        """Returns any reason why this is not good enough."""
        plan = self._plan
        plan.on_openvino, plan.off_openvino = nodes.on, nodes.off
        if not self._prepared.findings.untrapped_nodes.isdisjoint(nodes.refused):
            plan.guards.screened = True
        if nodes.on and (self._tuning.fallback or not nodes.refused):
            return None
        if not nodes.refused:
            return "the graph computes nothing that OpenVINO could take"
        names = ", ".join(sorted(set(nodes.refused.values())))
        return f"OpenVINO does not support {names} as the model uses it"
