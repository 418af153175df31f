"""Runs the probes on both providers, and compares their outputs."""

import threading
from collections.abc import Sequence

import numpy as np

from ..core.tensors import Tensors
from ..engine.guards import Guards
from ..engine.plan import ExecutionPlan, Sample
from ..engine.sessions import RunFailure, Session
from .probes import Probe, Run, Style

_TIMEOUT_SECONDS = 120


class Diverted(RunFailure):
    """A guard would have sent this request to the CPU provider."""


def run_with_timeout(session: Session) -> Run:
    """Generated inputs may keep a loop in the graph from ever ending."""

    def run(inputs: Tensors) -> Tensors:
        timer = threading.Timer(_TIMEOUT_SECONDS, session.interrupt)
        timer.start()
        try:
            return session.run(inputs)
        finally:
            timer.cancel()

    return run


def run_guarded(session: Session, guards: Guards) -> Run:
    def run(inputs: Tensors) -> Tensors:
        outputs = session.run(inputs)
        if failed := guards.pop_failed_check(outputs):
            raise Diverted(failed)
        return outputs

    return run


def choose_samples(probes: Sequence[Probe]) -> list[Sample]:
    """The first probe of each set of shapes, the first set last."""
    chosen: dict[object, Sample] = {}
    for probe in probes:
        shapes = tuple(array.shape for array in probe.inputs.values())
        chosen.setdefault(shapes, Sample(probe.inputs, probe.outputs))
    return list(chosen.values())[::-1]


def compare(
    plan: ExecutionPlan, probes: Sequence[Probe], cpu: Run, openvino: Run
) -> None:
    """Records in `plan` how far the providers differ, and any reason to fall back."""
    agreed = []
    for probe in probes:
        try:
            outputs = openvino(probe.inputs)
        except RunFailure as failure:
            # Generated sizes and axes may be ones that no real request will have.
            if isinstance(failure, Diverted) or plan.guards.control_inputs:
                continue
            raise
        disagreement = plan.tolerance.disagreement(probe.outputs, outputs)
        if disagreement and _is_ill_conditioned(plan, probe, cpu):
            continue
        disagreement = disagreement or _frozen_randomness(
            plan, probe, outputs, cpu, openvino
        )
        difference, _ = plan.tolerance.difference(probe.outputs, outputs)
        plan.compared += 1
        plan.largest_difference = max(plan.largest_difference, difference)
        if disagreement:
            plan.fallback_reason = (
                f"OpenVINO disagrees with the CPU provider: {disagreement}"
            )
            return
        agreed.append(probe)
    plan.samples = choose_samples(agreed)


def _is_ill_conditioned(plan: ExecutionPlan, probe: Probe, cpu: Run) -> bool:
    """Whether a change in the inputs' last bits changes the reference answer too."""
    if probe.style == Style.TIED:
        return False
    random = np.random.default_rng(0)
    nudged = dict(probe.inputs)
    for name in set(plan.guards.float_inputs) - set(plan.guards.control_inputs):
        array = nudged[name]
        noise = random.uniform(-8, 8, array.shape) * np.finfo(array.dtype).eps
        nudged[name] = np.asarray(array * (1 + noise), array.dtype)
    try:
        return plan.tolerance.disagreement(probe.outputs, cpu(nudged)) is not None
    except RunFailure:
        return False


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
