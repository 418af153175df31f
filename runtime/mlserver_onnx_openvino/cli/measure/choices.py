"""The settings that are worth trying on a model, and how they are written down."""

from typing import Any

from ...config.model_info import ModelInfo, ModelKind
from ...config.settings_files import OUR_RUNTIME, Values, merged
from ...core.messages import OPENVINO
from ...core.resources import available_cpus
from ...engine.plan import ExecutionPlan
from ...engine.tuning import tune
from ...tasks.registry import TASKS
from ...tasks.support.text_task import TextTask
from .serving import ON_CPU, ON_OPENVINO, Settings, options_with
from .subject import Subject

_BATCH_SIZES = (0, 8, 32)
_BATCH_TOKENS = (128, 512, 2048)


def provider_choices(
    subject: Subject, kind: ModelKind = ModelKind.GRAPH
) -> list[Settings]:
    """OpenVINO's come first. The CPU provider is left out if the settings forbid it."""
    if kind is ModelKind.GENERATOR:
        return [Settings()]  # Each load of a generator finds its faster provider.
    tuning = tune(subject.source.options, 1, 0)
    if not tuning.use_openvino:
        return [Settings(ON_OPENVINO), Settings()]
    return [Settings(), *([] if tuning.insists_on_openvino else [Settings(ON_CPU)])]


def is_on_openvino(info: ModelInfo) -> bool:
    return info.placement.provider == OPENVINO


def instance_choices(
    subject: Subject, settings: Settings, info: ModelInfo
) -> list[Settings]:
    """Fewer instances have more threads each. A generator always has one."""
    threads = options_with(subject, settings).threads or available_cpus()
    counts = {1, max(threads // 2, 1), threads} - {info.instances}
    return [
        settings.changed(instances=n)
        for n in sorted(counts)
        if info.kind is not ModelKind.GENERATOR
    ]


def batch_choices(
    subject: Subject,
    settings: Settings,
    info: ModelInfo,
    plan: ExecutionPlan,
    raw: bool,
) -> list[Settings]:
    """`raw` says that the samples are for the graph, past any pipeline."""
    if plan.unbatched_reason or info.kind is ModelKind.GENERATOR:
        return []
    task = TASKS.get(info.task.name) if info.task else None
    if task and issubclass(task, TextTask) and not raw:
        now = options_with(subject, settings).max_batch_tokens
        return [settings.changed(max_batch_tokens=n) for n in _BATCH_TOKENS if n != now]
    return [settings.changed(n) for n in _BATCH_SIZES if n != info.max_batch_size]


def written_out(subject: Subject, settings: Settings) -> Values:
    """The model's own model-settings.json, with these settings laid over it."""
    values: dict[str, Any] = {"name": subject.name, "implementation": OUR_RUNTIME}
    values |= subject.values
    if settings.max_batch_size is not None:
        values["max_batch_size"] = settings.max_batch_size
    own = (values.get("parameters") or {}).get("extra") or {}
    # A `null` is written only where there is a value that it has to undo.
    extra = {k: v for k, v in settings.extra.items() if v is not None or k in own}
    return merged(values, {"parameters": {"extra": extra}}) if extra else values
