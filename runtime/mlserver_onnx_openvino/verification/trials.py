"""Runs the probes on OpenVINO, and compares its outputs with the CPU provider's."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..core.child import record
from ..core.tensors import Array, Tensors
from ..engine.guards import Guards
from ..engine.installation import why_openvino_is_missing
from ..engine.plan import OPENVINO_GRAPH, ExecutionPlan, Sample
from ..engine.rounding import is_due_to_rounding
from ..engine.sessions import (
    CANARY,
    Diverted,
    Run,
    RunFailure,
    Session,
    has_openvino,
    open_openvino,
)
from ..engine.tuning import Tuning
from .guards.hazards import Findings
from .preparation import Prepared
from .probes import LARGEST_ORDINARY, Probe, Style
from .request import OpenVINOCrashed, VerifyRequest


class Declined(RunFailure):
    """OpenVINO takes too little of a graph. The text is a whole fallback reason."""


def known_fallback_reason(request: VerifyRequest, findings: Findings) -> str | None:
    """Returns why OpenVINO is not worth trying."""
    if not has_openvino():
        return why_openvino_is_missing()
    return request.fallback_reason or findings.fallback_reason


def fallback_reason_of(failure: RunFailure) -> str:
    if isinstance(failure, Declined):
        return str(failure)
    return f"OpenVINO cannot run the model: {failure}"


def open_guarded(prepared: Prepared, folder: Path, tuning: Tuning, threads: int) -> Run:
    """Open the graph on OpenVINO, and note in its plan where the nodes run."""
    plan = prepared.plan
    record(folder, OpenVINOCrashed("OpenVINO crashed on the model"))
    # The first session also loads the library, which is not the model's time.
    open_openvino(folder / CANARY, tuning.session, 1)
    path = folder / (plan.prefix + OPENVINO_GRAPH)
    session = open_openvino(path, tuning.session, threads)
    plan.compile_seconds = max(plan.compile_seconds, session.compile_seconds)
    nodes = session.assignment()
    plan.on_openvino = nodes.on
    plan.off_openvino = nodes.off
    if not prepared.findings.untrapped_nodes.isdisjoint(nodes.refused):
        plan.guards.screened = True
    if nodes.on and (tuning.fallback or not nodes.refused):
        return _run_guarded(session, plan.guards)
    if not nodes.refused:
        raise Declined("the graph computes nothing that OpenVINO could take")
    names = ", ".join(sorted(set(nodes.refused.values())))
    raise Declined(f"OpenVINO does not support {names} as the model uses it")


def _run_guarded(session: Session, guards: Guards) -> Run:
    def run(inputs: Tensors) -> Tensors:
        if reason := guards.fallback_reason(inputs):
            raise Diverted(reason)
        outputs = session.run(inputs)
        if failed := guards.pop_failed_check(outputs):
            raise Diverted(failed)
        return outputs

    return run


def choose_samples(probes: Sequence[Probe]) -> list[Sample]:
    """Returns the first probe of the first two sets of shapes, the first set last."""
    chosen: dict[object, Sample] = {}
    for probe in probes:
        shapes = tuple(array.shape for array in probe.inputs.values())
        chosen.setdefault(shapes, Sample(probe.inputs, probe.outputs))
    return list(chosen.values())[1::-1]


def compare(
    plan: ExecutionPlan, probes: Sequence[Probe], cpu: Run, openvino: Run
) -> None:
    """Records in `plan` how far the providers differ, and any reason to fall back."""
    agreed: list[Probe] = []
    lent: list[tuple[Array, Array]] = []
    for probe in probes:
        copies = {name: array.copy() for name, array in probe.inputs.items()}
        lent += zip(probe.inputs.values(), copies.values(), strict=True)
        try:
            outputs = openvino(copies)
        except Diverted:
            continue
        except RunFailure:
            # Generated sizes and axes may be ones that no real request will have.
            if not (probe.is_extreme or plan.guards.control_inputs):
                raise
            _reset(openvino, choose_samples(agreed))
            continue
        disagreement = plan.tolerance.disagreement(probe.outputs, outputs)
        difference, _ = plan.tolerance.difference(probe.outputs, outputs)
        if disagreement and _is_excused(plan, probe, outputs, cpu):
            if plan.tolerance.overall and not probe.is_extreme:
                plan.largest_difference = max(plan.largest_difference, difference)
            continue
        if disagreement and probe.style == Style.LARGE and plan.guards.data_floats:
            # Such requests are easy to tell, so the others can stay on OpenVINO.
            limits = dict.fromkeys(plan.guards.data_floats, LARGEST_ORDINARY)
            plan.guards.float_limits |= limits
            continue
        disagreement = disagreement or _frozen_randomness(
            plan, probe, outputs, cpu, openvino
        )
        plan.compared += 1
        plan.largest_difference = max(plan.largest_difference, difference)
        if disagreement:
            plan.fallback_reason = (
                f"OpenVINO disagrees with the CPU provider: {disagreement}"
            )
            return
        agreed.append(probe)
    plan.samples = choose_samples(agreed)
    if not all(np.array_equal(*pair) for pair in lent):
        plan.fallback_reason = "OpenVINO writes into the inputs of earlier requests"


def answers_any(
    openvino: Run, invalid: Sequence[Tensors], samples: Sequence[Sample]
) -> bool:
    """Returns whether OpenVINO gives outputs for any of the requests that it should
    refuse.
    """
    for inputs in invalid:
        try:
            openvino(inputs)
        except Diverted:
            continue
        except RunFailure:
            _reset(openvino, samples)
        else:
            return True
    return False


def _reset(openvino: Run, samples: Sequence[Sample]) -> None:
    """After a failure, OpenVINO fails valid requests too, until it has run others."""
    for sample in samples:
        with contextlib.suppress(RunFailure):
            openvino(sample.inputs)


def _is_excused(plan: ExecutionPlan, probe: Probe, outputs: Tensors, cpu: Run) -> bool:
    # Where every layer rounds, an output that is nearly blank is mostly rounding error.
    if probe.is_extreme and plan.tolerance.overall:
        return True
    # Halves are there to show how a provider rounds, and a nudge would hide that.
    if probe.style == Style.TIED and not plan.tolerance.ranked_outputs:
        return False
    floats = plan.guards.data_floats
    both = (probe.outputs, outputs)
    return is_due_to_rounding(plan.tolerance, cpu, probe.inputs, floats, both)


def _frozen_randomness(
    plan: ExecutionPlan, probe: Probe, outputs: Tensors, cpu: Run, openvino: Run
) -> str | None:
    for name in sorted(plan.tolerance.random_outputs):
        varies = np.count_nonzero(cpu(probe.inputs)[name] != probe.outputs[name]) > 2
        if varies and all(
            np.array_equal(openvino(probe.inputs)[name], outputs[name])
            for _ in range(8)
        ):
            return f"output {name!r} should be random, but repeats"
    return None
