"""The verifying process. Its one argument is the path of the workspace."""

import copy
import pickle
import resource
import sys
from dataclasses import replace
from pathlib import Path

from ..core.errors import LoadError
from ..engine.plan import CPU_GRAPH, OPENVINO_GRAPH, ExecutionPlan
from ..engine.sessions import (
    RunFailure,
    has_openvino,
    open_cpu,
    open_openvino,
    openvino_devices,
)
from . import division, hazards, interface, storage
from .batching import unbatched_reason
from .graph import Graph
from .launcher import REQUEST_FILE, RESULT_FILE, VerifyRequest
from .precision import tolerance_for
from .probes import ProbeGenerator
from .run_time import time_follows_shapes
from .trials import choose_samples, compare, run_guarded, run_with_timeout


class Verification:
    """Reads a `VerifyRequest`, and writes the graphs and the result to `folder`."""

    def __init__(self, request: VerifyRequest, folder: Path) -> None:
        self._request, self._folder, self._tuning = request, folder, request.tuning

    def record(self, result: ExecutionPlan | LoadError) -> None:
        draft = self._folder / "draft"
        draft.write_bytes(pickle.dumps(result))
        draft.replace(self._folder / RESULT_FILE)

    def run(self) -> ExecutionPlan:
        tuning = self._tuning
        self._require_device()
        plan, generator = self._prepare()
        cpu, references = None, []
        if tuning.verify or plan.fallback_reason or not tuning.use_openvino:
            self._record_for_crash(plan, "the CPU provider crashed on generated inputs")
            try:
                session = open_cpu(
                    self._folder / CPU_GRAPH, tuning.session, tuning.threads
                )
            except RunFailure as failure:
                raise LoadError(
                    f"ONNX Runtime cannot load {self._request.model}: {failure}"
                ) from None
            cpu = run_with_timeout(session)
            references = generator.accepted_by(cpu)
        serving = cpu
        plan.samples = choose_samples(references)
        if tuning.use_openvino and not plan.fallback_reason:
            self._record_for_crash(plan, "OpenVINO crashed on the model")
            try:
                threads = tuning.threads // tuning.instances(plan.weight_bytes)
                session = open_openvino(
                    self._folder / OPENVINO_GRAPH, tuning.session, threads
                )
                plan.on_openvino, plan.off_openvino = session.operators()
                openvino = run_guarded(session, plan.guards)
                plan.fallback_reason = self._placement_problem(plan)
                if not plan.fallback_reason and cpu:
                    compare(plan, references, cpu, openvino)
                elif not plan.fallback_reason:
                    plan.samples = choose_samples(generator.accepted_by(openvino))
                if not plan.fallback_reason:
                    serving = openvino
            except RunFailure as failure:
                plan.fallback_reason = f"OpenVINO cannot run the model: {failure}"
        if tuning.max_batch_size > 1 and serving:
            self.record(replace(plan, unbatched_reason="a batch crashed its provider"))
            plan.unbatched_reason = unbatched_reason(plan, generator, serving)
        return plan

    def _require_device(self) -> None:
        """ONNX Runtime would take the CPU provider for a missing device, silently."""
        wanted = self._tuning.session.device
        if wanted == "CPU":
            return
        devices = openvino_devices()
        if not {wanted, f"{wanted}.0", wanted.removesuffix(".0")} & set(devices):
            raise LoadError(
                f"device {wanted} is not on this machine; OpenVINO has {devices}"
            )

    def _prepare(self) -> tuple[ExecutionPlan, ProbeGenerator]:
        model, weight_bytes = storage.load(self._request.model, self._folder)
        labels = interface.replace_zipmaps(model)
        signature, warnings = interface.read_signature(model)
        total_nodes = len(model.graph.node)

        for_cpu = Graph(copy.deepcopy(model))
        division.trap_faults(for_cpu)
        storage.save(for_cpu.model, self._folder / CPU_GRAPH)

        interface.strip_unused(model)
        graph = Graph(model)
        tolerance = tolerance_for(graph, self._tuning.session.precision)
        is_steady = time_follows_shapes(graph)
        findings = hazards.guard(graph)
        storage.save(graph.model, self._folder / OPENVINO_GRAPH)
        storage.save_canary(self._folder)

        plan = ExecutionPlan(
            signature,
            findings.guards,
            tolerance,
            weight_bytes,
            total_nodes,
            labels,
            warnings,
            time_follows_shapes=is_steady,
        )
        if self._tuning.use_openvino:
            missing = "this installation of ONNX Runtime has no OpenVINO provider"
            plan.fallback_reason = (
                findings.fallback_reason if has_openvino() else missing
            )
        return plan, ProbeGenerator(signature, findings, self._request.shapes)

    def _record_for_crash(self, plan: ExecutionPlan, reason: str) -> None:
        """Write the result that the server should use if the next step kills us."""
        self.record(replace(plan, fallback_reason=plan.fallback_reason or reason))

    def _placement_problem(self, plan: ExecutionPlan) -> str | None:
        if plan.on_openvino and (self._tuning.fallback or not plan.off_openvino):
            return None
        if not plan.off_openvino:
            return "the graph computes nothing that OpenVINO could take"
        names = ", ".join(sorted(plan.off_openvino))
        return f"OpenVINO does not support {names} as the model uses it"


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder = Path(sys.argv[1])
    request: VerifyRequest = pickle.loads((folder / REQUEST_FILE).read_bytes())
    verification = Verification(request, folder)
    try:
        verification.record(verification.run())
    except LoadError as error:
        verification.record(error)
    except OSError as error:
        verification.record(
            LoadError(f"cannot prepare {request.model} in {folder}: {error}")
        )
    except Exception as error:
        verification.record(LoadError(f"cannot verify {request.model}: {error!r:.500}"))


if __name__ == "__main__":
    main()
