"""The settings that are worth trying on a model, and how to write them down."""

from typing import Any

from ...config.model_info import ModelInfo, ModelKind
from ...config.settings_files import OUR_RUNTIME, Values, merged
from ...core.messages import OPENVINO
from ...core.resources import available_cpus, has_precision
from ...engine.plan import ExecutionPlan
from ...engine.tuning import tune
from ...tasks.registry import TASKS
from ...tasks.support.text_task import TextTask
from .serving import ON_CPU, ON_OPENVINO, Overrides, Verified, options_with
from .target import Target

_BATCH_SIZES = (0, 8, 32)
_BATCH_TOKENS = (128, 512, 2048)


def provider_choices(
    target: Target, kind: ModelKind = ModelKind.GRAPH
) -> list[Overrides]:
    """Returns the providers to try, OpenVINO first.

    The settings may rule out the CPU provider.
    """
    if kind is ModelKind.GENERATOR:
        return [Overrides()]  # Each load of a generator finds its faster provider.
    tuning = tune(target.source.options, 1, 0)
    if not tuning.use_openvino:
        return [Overrides(ON_OPENVINO), Overrides()]
    return [Overrides(), *([] if tuning.insists_on_openvino else [Overrides(ON_CPU)])]


def bf16_choice(target: Target, verified: Verified) -> Overrides | None:
    """Returns the settings for bf16, if this CPU and this model could gain from it.

    A decoding step is slower in bf16. So among generators, only one whose encoder reads
    features can gain.
    """
    session = tune(target.source.options, 1, 0).session
    if session.device != "CPU" or session.precision != "f32":
        return None
    if not has_precision("bf16"):
        return None
    generation = verified.generation
    if verified.plan.fallback_reason or verified.plan.cpu_reason:
        return None
    if generation and not generation.layout.features:
        return None
    return provider_choices(target)[0].changed(precision="bf16")


def is_on_openvino(info: ModelInfo) -> bool:
    return info.placement.provider == OPENVINO


def instance_choices(
    target: Target, overrides: Overrides, info: ModelInfo
) -> list[Overrides]:
    """Returns other numbers of instances to try. A generator always has one."""
    threads = options_with(target, overrides).threads or available_cpus()
    counts = {1, max(threads // 2, 1), threads} - {info.instances}
    return [
        overrides.changed(instances=n)
        for n in sorted(counts)
        if info.kind is not ModelKind.GENERATOR
    ]


def batch_choices(
    target: Target,
    overrides: Overrides,
    info: ModelInfo,
    plan: ExecutionPlan,
    raw: bool,
) -> list[Overrides]:
    """Returns other batch sizes to try.

    `raw` means that the samples bypass any pipeline.
    """
    if plan.unbatched_reason or info.kind is ModelKind.GENERATOR:
        return []
    task = TASKS.get(info.task.name) if info.task else None
    if task and issubclass(task, TextTask) and not raw:
        now = options_with(target, overrides).max_batch_tokens
        return [
            overrides.changed(max_batch_tokens=n) for n in _BATCH_TOKENS if n != now
        ]
    return [overrides.changed(n) for n in _BATCH_SIZES if n != info.max_batch_size]


def written_out(target: Target, overrides: Overrides) -> Values:
    """Returns the model's own model-settings.json, with these overrides applied."""
    values: dict[str, Any] = {"name": target.name, "implementation": OUR_RUNTIME}
    values |= target.values
    if overrides.max_batch_size is not None:
        values["max_batch_size"] = overrides.max_batch_size
    current_extra = (values.get("parameters") or {}).get("extra") or {}
    # A `null` is written only where there is a value that it has to undo.
    extra = {
        k: v for k, v in overrides.extra.items() if v is not None or k in current_extra
    }
    return merged(values, {"parameters": {"extra": extra}}) if extra else values
