"""Verifies and times a model. The result is what `--json` prints."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from ...core.messages import CPU, OPENVINO, Placement
from ...core.resources import available_cpus
from ...core.tensors import TensorSpec
from ...engine.decoding.engine import GenerationEngine
from ...engine.plan import ExecutionPlan
from ...engine.runner import Runner
from ...engine.tuning import tune
from ...engine.workspace import Workspace
from ...pipelines.tasks import open_pipeline, verify_request
from ...serving.isolation import check_isolation
from ...verification.launcher import verify
from .advice import curl_command, generate_command, suggested_settings
from .subject import CheckedModel
from .timing import latency_ms, requests_a_second

Findings = dict[str, Any]

_TRIED_BATCH = 8
_SUGGESTED_BATCH = 32
_GAIN_THAT_PAYS = 1.15


def check_model(
    subject: CheckedModel,
    shapes: dict[str, tuple[int, ...]],
    say: Callable[[str], None],
) -> Findings:
    options, files = subject.options, subject.files
    check_isolation(options)
    tuning = replace(tune(options, available_cpus(), _TRIED_BATCH), verify=True)
    with contextlib.closing(Workspace()) as workspace:
        say("comparing OpenVINO with the CPU provider")
        request = replace(verify_request(options, files, tuning), shapes=shapes)
        plan = verify(request, workspace.path)
        pipeline, task = open_pipeline(subject.name, options, plan, files)
        say("compiling")
        if pipeline and pipeline.generator:
            engine = GenerationEngine(subject.name, plan, tuning, workspace, 1)
            shown = replace(plan, signature=pipeline.signature)
            findings = _describe(subject, shown, engine.placement)
            findings["warnings"] += pipeline.generator.warnings
            return findings | {
                "generates": True,
                "curl": generate_command(subject),
                "settings": suggested_settings(subject, 0),
            }
        if plan.generation and plan.generation.bare_graph:
            plan = plan.generation.bare_graph
            tuning = replace(tuning, use_openvino=tuning.insists_on_openvino)
        plan.warnings += [task.problem] if task and task.problem else []
        serving = Runner(subject.name, plan, tuning, workspace)
        findings = _describe(subject, plan, serving.placement)
        if plan.samples:
            inputs = plan.samples[-1].inputs
            runners = {serving.placement.provider: serving}
            if OPENVINO in runners:
                on_cpu = replace(tuning, use_openvino=False)
                runners[CPU] = Runner(subject.name, plan, on_cpu, workspace)
            for provider, runner in runners.items():
                say(f"timing {provider}")
                findings["speed"][provider] = {
                    "latency_ms": latency_ms(runner, inputs),
                    "requests_a_second": requests_a_second(runner, inputs),
                }
            if not plan.unbatched_reason:
                say("timing batches")
                alone = findings["speed"][serving.placement.provider][
                    "requests_a_second"
                ]
                gain = requests_a_second(serving, inputs, _TRIED_BATCH) / alone
                findings["batching"] |= {"gain": gain, "pays": gain > _GAIN_THAT_PAYS}
            findings["timed_shapes"] = {name: a.shape for name, a in inputs.items()}
            findings["curl"] = curl_command(subject, serving, inputs)
    batch = _SUGGESTED_BATCH if findings["batching"]["pays"] else 0
    return findings | {"settings": suggested_settings(subject, batch)}


def _describe(
    subject: CheckedModel, plan: ExecutionPlan, placement: Placement
) -> Findings:
    def tensors(specs: tuple[TensorSpec, ...]) -> list[dict[str, Any]]:
        return [
            {"name": s.name, "datatype": s.datatype, "shape": s.shape} for s in specs
        ]

    difference = plan.largest_difference
    return {
        "servable": True,
        "file": str(subject.files.model),
        "settings_folder": str(subject.home),
        "inputs": tensors(plan.signature.inputs),
        "optional_inputs": tensors(plan.signature.optional_inputs),
        "outputs": tensors(plan.signature.outputs),
        **asdict(placement),
        "operators_off_openvino": dict(plan.off_openvino),
        "agreement": {
            "requests": plan.compared,
            # None: a shape or an integer differs.
            "largest_difference": difference if difference < float("inf") else None,
            "tolerance": plan.tolerance.relative,
        },
        "warnings": plan.warnings,
        "generates": False,
        "speed": {},
        "timed_shapes": None,
        "batching": {
            "safe": not plan.unbatched_reason,
            "reason": plan.unbatched_reason,
            "requests": _TRIED_BATCH,
            "gain": None,
            "pays": False,
        },
        "curl": None,
    }
