"""Verifies and times a model. The result is what `--json` prints."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ...backends.base import Backend
from ...config.model_info import ModelInfo, ModelKind
from ...core.errors import LoadError, RequestError
from ...core.tensors import TensorSpec
from ...engine.plan import ExecutionPlan
from ...loading.cache import VerificationCache
from ...tasks.base import GeneratorTask
from ..measure.choices import (
    batch_choices,
    bf16_choice,
    is_on_openvino,
    provider_choices,
    written_out,
)
from ..measure.samples import SampleRequest, graph_inputs
from ..measure.serving import Overrides, Verified
from ..measure.synthetic import synthetic_requests
from ..measure.target import Target
from ..measure.timing import CONCURRENCY, MIN_GAIN, Stopwatch
from .curl import curl_command

Findings = dict[str, Any]
Say = Callable[[str], None]


async def check_model(
    target: Target, shapes: dict[str, tuple[int, ...]], say: Say
) -> Findings:
    say("comparing OpenVINO with the CPU provider")
    cache = VerificationCache.configured(is_read=False)
    verified = await Verified.make(
        target, target.files, Overrides(), shapes, cache=cache
    )
    with contextlib.closing(verified):
        say("compiling")
        async with verified.opened(Overrides()) as backend:
            plan = verified.plan
            task = verified.task()
            findings = _describe(target, plan, backend.info)
            findings["warnings"] += verified.spec().tuning.warnings
            advice = Overrides()
            if isinstance(task, GeneratorTask):
                findings["warnings"] += task.warnings
            if samples := await synthetic_requests(
                backend, plan, keeps_shapes=bool(shapes)
            ):
                runs = graph_inputs(backend, task, samples)
                runs.sort(key=lambda run: sum(array.size for array in run.values()))
                middle = runs[len(runs) // 2] if runs else {}
                findings["timed_shapes"] = {n: a.shape for n, a in middle.items()}
                findings["curl"] = await curl_command(target, backend, samples[0])
                advice = await _time(target, verified, backend, samples, findings, say)
                if settings := bf16_choice(target, verified):
                    say("verifying and timing bf16")
                    findings["bf16"] = await _bf16(
                        target,
                        settings,
                        shapes,
                        Stopwatch(backend, samples, CONCURRENCY),
                    )
    return findings | {"settings": written_out(target, advice)}


async def _time(
    target: Target,
    verified: Verified,
    baseline: Backend,
    samples: list[SampleRequest],
    findings: Findings,
    say: Say,
) -> Overrides:
    """Adds the timings to `findings`, and returns the settings that were fastest."""
    stopwatch = Stopwatch(baseline, samples, CONCURRENCY)

    async def time(settings: Overrides) -> tuple[float, Overrides, ModelInfo]:
        opening = verified.opened(settings) if settings != Overrides() else None
        async with opening or contextlib.nullcontext(baseline) as backend:
            provider = backend.info.placement.provider
            size = settings.max_batch_size
            batches = f", batches of {size}" if size else ""
            say(f"timing {provider}{batches}")
            speed = await stopwatch.time(backend)
        figures = {k: getattr(speed, k) for k in ("latency_ms", "requests_a_second")}
        findings["speed"].setdefault(provider, figures)
        return speed.gain, settings, backend.info

    gain, advice, info = await time(Overrides())
    # The model was verified only for the provider of its settings, and the CPU's.
    choices = provider_choices(target, verified.kind)
    for settings in choices[1:] if is_on_openvino(info) else ():
        timing = await time(settings)
        if timing[0] >= gain * MIN_GAIN:
            gain, advice, info = timing
    findings["faster_provider"] = info.placement.provider
    choices = batch_choices(target, advice, info, verified.plan, samples[0].raw)
    gains = {info.max_batch_size: gain}
    for settings in (each for each in choices if each.max_batch_size is not None):
        gains[settings.max_batch_size or 0] = (await time(settings))[0]
    if len(gains) > 1:
        size = max(filter(None, gains), key=gains.__getitem__)
        pays = gains[size] >= gains[0] * MIN_GAIN
        findings["batching"] |= {
            "requests": size,
            "gain": gains[size] / gains[0],
            "pays": pays,
        }
        best_size = size if pays else 0
        if best_size != info.max_batch_size:
            advice = advice.changed(best_size)
    return advice


async def _bf16(
    target: Target,
    settings: Overrides,
    shapes: dict[str, tuple[int, ...]],
    stopwatch: Stopwatch,
) -> Findings:
    """Returns the gain of bf16, or why there is none. Only `optimize` may advise it."""
    try:
        verified = await Verified.make(target, target.files, settings, shapes)
        with contextlib.closing(verified):
            if reason := verified.plan.fallback_reason:
                raise LoadError(reason)
            async with verified.opened(settings) as backend:
                speed = await stopwatch.time(backend)
    except (LoadError, RequestError) as error:
        return {"gain": None, "problem": str(error)}
    return {"gain": speed.gain, "problem": None}


def _describe(target: Target, plan: ExecutionPlan, info: ModelInfo) -> Findings:
    def tensors(specs: tuple[TensorSpec, ...]) -> list[dict[str, Any]]:
        return [
            {"name": s.name, "datatype": s.datatype, "shape": s.shape} for s in specs
        ]

    difference = plan.largest_difference
    task = info.task
    signature = (
        info.signature if info.kind is ModelKind.GENERATOR else info.graph_signature
    )
    return {
        "servable": True,
        "file": target.origin or str(target.files.model),
        "settings_folder": None if target.origin else str(target.home),
        "task": task.name if task else None,
        "inputs": tensors(signature.inputs),
        "optional_inputs": tensors(signature.optional_inputs),
        "outputs": tensors(signature.outputs),
        **asdict(info.placement),
        "operators_off_openvino": dict(plan.off_openvino),
        "agreement": {
            "requests": plan.compared,
            # This is None if a shape or an integer differs.
            "largest_difference": difference if difference < float("inf") else None,
            "tolerance": plan.tolerance.relative,
        },
        "warnings": plan.warnings + ([info.task_problem] if info.task_problem else []),
        "speed": {},
        "faster_provider": None,
        "timed_shapes": None,
        "batching": {
            "safe": not plan.unbatched_reason,
            "reason": plan.unbatched_reason,
            "requests": 0,
            "gain": None,
            "pays": False,
        },
        "bf16": None,
        "curl": None,
    }
