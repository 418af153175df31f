"""Adds the stages of a request to its trace, in OpenTelemetry's words for models.

The stages may have run in another process, so their spans are written afterwards.
"""

import time

from opentelemetry import trace
from opentelemetry.util.types import AttributeValue

from ..core.messages import InferRequest, InferResult
from ..protocols.interface import ModelInterface

# None unless MLServer's tracing is on.
tracer: trace.Tracer | None = None


def add_spans(
    model: ModelInterface, request: InferRequest, result: InferResult
) -> None:
    """Call this with a request's last result, while its own span is the current one."""
    if tracer is None or not (parent := trace.get_current_span()).is_recording():
        return
    facts: dict[str, AttributeValue] = {"gen_ai.request.model": model.name}
    if request.body and request.body.operation:
        facts["gen_ai.operation.name"] = request.body.operation
    elif model.info.task and model.info.task.operation:
        facts["gen_ai.operation.name"] = model.info.task.operation
    stages = {"queue": result.queued_seconds, "run": result.run_seconds}
    if progress := result.generation:
        stages["prefill"] = progress.prefill_seconds
        stages["decode"] = max(stages.pop("run") - progress.prefill_seconds, 0)
        facts["gen_ai.usage.input_tokens"] = progress.prompt_tokens
        facts["gen_ai.usage.cache_read.input_tokens"] = progress.cached_tokens
        facts["gen_ai.usage.output_tokens"] = progress.completion_tokens
    elif result.tokens:
        facts["gen_ai.usage.input_tokens"] = result.tokens
    parent.set_attributes(facts)
    moment = time.time_ns() - int(sum(stages.values()) * 1e9)
    for name, seconds in stages.items():
        span = tracer.start_span(name, attributes=facts, start_time=moment)
        span.end(moment := moment + int(seconds * 1e9))
