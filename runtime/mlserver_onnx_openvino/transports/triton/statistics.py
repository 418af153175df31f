"""Triton's statistics extension, from the numbers behind our metrics."""

import time
from collections.abc import Iterable
from typing import Any

from ...config.triton.schema import message_class
from ...serving.handle import ModelHandle


def describe_statistics(handles: Iterable[ModelHandle]) -> Any:
    kind = message_class("ModelStatisticsResponse")
    return kind(model_stats=[_of_version(handle) for handle in handles])


def _of_version(handle: ModelHandle) -> dict[str, Any]:
    series = handle.metrics
    is_batched = handle.interface.info.declared_batch_size
    runs = {rows: tuple(totals) for rows, totals in sorted(series.runs.items())}
    executions = sum(count for count, _ in runs.values())
    if runs and not is_batched:
        # Without a batch dimension, Triton counts each request as one inference.
        runs = {1: (executions, sum(seconds for _, seconds in runs.values()))}
    computed, compute_seconds = series.inference.totals()
    last_inference = 0
    if series.last_request_at:
        ago = time.monotonic() - series.last_request_at
        last_inference = round((time.time() - ago) * 1000)
    return {
        "name": handle.interface.name,
        "version": handle.interface.version or "",
        "last_inference": last_inference,
        "inference_count": int(
            sum(rows * count for rows, (count, _) in runs.items())
            if is_batched
            else computed
        ),
        "execution_count": int(executions),
        "inference_stats": {
            "success": _duration(*series.success.totals()),
            "fail": _duration(series.refusals.total(), series.failure_seconds),
            "queue": _duration(*series.queue.totals()),
            # perf_analyzer insists on one count for these three. Ours would differ, as
            # a stream has many parts to encode, and an ensemble's step has none.
            "compute_input": _duration(computed, series.decode.totals()[1]),
            "compute_infer": _duration(computed, compute_seconds),
            "compute_output": _duration(computed, series.encode.totals()[1]),
            "cache_hit": {},
            "cache_miss": {},
        },
        "batch_stats": [
            {
                "batch_size": rows,
                # Requests are decoded and encoded one by one, outside of any batch.
                "compute_input": _duration(count, 0),
                "compute_infer": _duration(count, seconds),
                "compute_output": _duration(count, 0),
            }
            for rows, (count, seconds) in runs.items()
        ],
    }


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": round(seconds * 1e9)}
