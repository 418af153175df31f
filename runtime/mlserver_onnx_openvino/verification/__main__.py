"""The child's course of action. Its one argument is the workspace."""

import copy
import pickle
import resource
import sys
from dataclasses import replace
from pathlib import Path

from ..core.errors import LoadError
from ..engine.plan import CPU_GRAPH, OPENVINO_GRAPH, Plan
from ..engine.sessions import (
    RunFailure,
    has_openvino,
    open_cpu,
    open_openvino,
    openvino_devices,
)
from ..engine.workspace import ORDER_FILE
from . import division, hazards, interface, storage
from .batching import batching_objection
from .graph import Graph
from .launcher import VERDICT_FILE, Order
from .precision import tolerance_for
from .probes import Prober
from .trials import choose_samples, compare, run_guarded, run_patiently


class Examination:
    def __init__(self, order: Order, folder: Path) -> None:
        self._order, self._folder, self._tuning = order, folder, order.tuning

    def record(self, verdict: Plan | LoadError) -> None:
        draft = self._folder / "draft"
        draft.write_bytes(pickle.dumps(verdict))
        draft.replace(self._folder / VERDICT_FILE)

    def run(self) -> Plan:
        tuning = self._tuning
        self._require_device()
        plan, prober = self._prepare()
        cpu, references = None, []
        if tuning.verify or plan.fallback_reason or not tuning.use_openvino:
            self._in_case_of_crash(plan, "the CPU provider crashed on generated inputs")
            try:
                session = open_cpu(
                    self._folder / CPU_GRAPH, tuning.session, tuning.threads
                )
            except RunFailure as failure:
                raise LoadError(
                    f"ONNX Runtime cannot load {self._order.model}: {failure}"
                ) from None
            cpu = run_patiently(session)
            references = prober.accepted_by(cpu)
        serving = cpu
        plan.samples = choose_samples(references)
        if tuning.use_openvino and not plan.fallback_reason:
            self._in_case_of_crash(plan, "OpenVINO crashed on the model")
            try:
                threads = tuning.threads // tuning.lanes(plan.weight_bytes)
                session = open_openvino(
                    self._folder / OPENVINO_GRAPH, tuning.session, threads
                )
                plan.on_openvino, plan.off_openvino = session.operators()
                openvino = run_guarded(session, plan.guards)
                plan.fallback_reason = self._misplacement(plan)
                if not plan.fallback_reason and cpu:
                    compare(plan, references, cpu, openvino)
                elif not plan.fallback_reason:
                    plan.samples = choose_samples(prober.accepted_by(openvino))
                if not plan.fallback_reason:
                    serving = openvino
            except RunFailure as failure:
                plan.fallback_reason = f"OpenVINO cannot run the model: {failure}"
        if tuning.max_batch_size > 1 and serving:
            self.record(replace(plan, unbatched_reason="a batch crashed its provider"))
            plan.unbatched_reason = batching_objection(plan, prober, serving)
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

    def _prepare(self) -> tuple[Plan, Prober]:
        model, weight_bytes = storage.load(self._order.model, self._folder)
        labels = interface.unzip_maps(model)
        signature, warnings = interface.settle(model)
        total_nodes = len(model.graph.node)

        for_cpu = Graph(copy.deepcopy(model))
        division.trap_faults(for_cpu)
        storage.save(for_cpu.model, self._folder / CPU_GRAPH)

        interface.strip_unused(model)
        graph = Graph(model)
        tolerance = tolerance_for(graph, self._tuning.session.precision)
        findings = hazards.guard(graph)
        storage.save(graph.model, self._folder / OPENVINO_GRAPH)
        storage.save_canary(self._folder)

        plan = Plan(
            signature,
            findings.guards,
            tolerance,
            weight_bytes,
            total_nodes,
            labels,
            warnings,
        )
        if self._tuning.use_openvino:
            missing = "this installation of ONNX Runtime has no OpenVINO provider"
            plan.fallback_reason = findings.obstacle if has_openvino() else missing
        return plan, Prober(signature, findings, self._order.shapes)

    def _in_case_of_crash(self, plan: Plan, reason: str) -> None:
        self.record(replace(plan, fallback_reason=plan.fallback_reason or reason))

    def _misplacement(self, plan: Plan) -> str | None:
        if plan.on_openvino and (self._tuning.fallback or not plan.off_openvino):
            return None
        if not plan.off_openvino:
            return "the graph computes nothing that OpenVINO could take"
        names = ", ".join(sorted(plan.off_openvino))
        return f"OpenVINO does not support {names} as the model uses it"


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder = Path(sys.argv[1])
    order: Order = pickle.loads((folder / ORDER_FILE).read_bytes())
    examination = Examination(order, folder)
    try:
        examination.record(examination.run())
    except LoadError as error:
        examination.record(error)
    except OSError as error:
        examination.record(
            LoadError(f"cannot prepare {order.model} in {folder}: {error}")
        )
    except Exception as error:
        examination.record(LoadError(f"cannot examine {order.model}: {error!r:.500}"))


if __name__ == "__main__":
    main()
