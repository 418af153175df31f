"""Adds the stages of a request to its trace, in OpenTelemetry's words for models.

The stages may have run in another process, so their spans are written afterwards.
"""

import time

from opentelemetry import trace
from opentelemetry.util.types import AttributeValue

from ..core.messages import InferRequest, InferResult
from ..protocols.interface import ModelInterface

# This is None unless MLServer's tracing is on.
tracer: trace.Tracer | None = None


def add_spans(
    model: ModelInterface, request: InferRequest, result: InferResult
) -> None:
    """Call this with a request's last result, while its own span is the current one."""
    if tracer is None or not (parent := trace.get_current_span()).is_recording():
        return
    attributes: dict[str, AttributeValue] = {"gen_ai.request.model": model.name}
    if request.body and request.body.operation:
        attributes["gen_ai.operation.name"] = request.body.operation
    elif model.info.task and model.info.task.operation:
        attributes["gen_ai.operation.name"] = model.info.task.operation
    stages = {"queue": result.queued_seconds, "run": result.run_seconds}
    if stats := result.generation:
        stages["prefill"] = stats.prefill_seconds
        stages["decode"] = max(stages.pop("run") - stats.prefill_seconds, 0)
        attributes["gen_ai.usage.input_tokens"] = stats.prompt_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = stats.cached_tokens
        attributes["gen_ai.usage.output_tokens"] = stats.completion_tokens
    elif result.tokens:
        attributes["gen_ai.usage.input_tokens"] = result.tokens
    parent.set_attributes(attributes)
    moment = time.time_ns() - int(sum(stages.values()) * 1e9)
    for name, seconds in stages.items():
        span = tracer.start_span(name, attributes=attributes, start_time=moment)
        moment += int(seconds * 1e9)
        span.end(moment)
