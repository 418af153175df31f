"""Sorts the fields of a `ModelConfig` into those that we honour, ignore and lack."""

from collections.abc import Iterator
from typing import Any

_QUEUE = "dynamic_batching.default_queue_policy"
# The fields of these messages are sorted one by one.
_OPENED = {
    *("input", "output", "dynamic_batching", _QUEUE, "instance_group"),
    *("ensemble_scheduling", "ensemble_scheduling.step", "model_transaction_policy"),
}
_HONOURED = {
    *("name", "platform", "backend", "version_policy", "max_batch_size"),
    "default_model_filename",
    *(f"input.{key}" for key in ("name", "data_type", "dims", "reshape", "optional")),
    "input.format",
    *(f"output.{key}" for key in ("name", "data_type", "dims", "reshape")),
    "output.label_filename",
    *(f"{_QUEUE}.{key}" for key in ("max_queue_size", "default_timeout_microseconds")),
    f"{_QUEUE}.timeout_action",
    *("instance_group.count", "instance_group.passive"),
    *(f"ensemble_scheduling.step.{key}" for key in ("model_name", "model_version")),
    *(f"ensemble_scheduling.step.{key}" for key in ("input_map", "output_map")),
}
# These, and any other field within the last two, change only how fast Triton answers.
_TUNING = (
    *("optimization", "parameters", "model_warmup", "response_cache", "metric_tags"),
    *(
        "model_metrics",
        "cc_model_filenames",
        "ensemble_scheduling.max_inflight_requests",
    ),
    *("dynamic_batching", "instance_group"),
)


def sort_fields(config: Any) -> tuple[list[str], list[str]]:
    """Returns the fields that only tune Triton, and those that we do not support.

    A field of a later Triton is unsupported until it is listed here.
    """
    ignored = []
    unsupported = []
    for path in dict.fromkeys(_paths(config, "")):
        if path in _HONOURED:
            continue
        if path in _TUNING or path.partition(".")[0] in _TUNING:
            ignored.append(path)
        else:
            unsupported.append(path)
    return ignored, unsupported


def _paths(message: Any, prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if path in _OPENED:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _paths(inner, f"{path}.")
        elif path != "instance_group.kind" or _enum_name(field, value) != "KIND_CPU":
            yield path


def _enum_name(field: Any, number: int) -> str:
    known = field.enum_type.values_by_number.get(number)
    return str(known.name) if known else ""
