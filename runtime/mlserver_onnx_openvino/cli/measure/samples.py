"""The requests that a model is measured on, and what they become at its graph."""

import secrets
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...backends.base import Backend
from ...backends.configured import ConfiguredBackend
from ...config.model_info import ModelKind
from ...core.messages import InferRequest, InferResult
from ...core.tensors import Tensors
from ...tasks.base import GraphTask, Task

# A sample may wait for as long as the samples before it take.
_PATIENCE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class SampleRequest:
    inputs: Tensors
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # A raw sample bypasses any pipeline, and goes to the graph.
    raw: bool = False
    # Where it came from, for messages.
    origin: str = ""


def as_request(sample: SampleRequest) -> InferRequest:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    inputs = dict(sample.inputs)
    parameters = dict(sample.parameters)
    return InferRequest("-", inputs, parameters, sample.raw, deadline)


def ask(backend: Backend, sample: SampleRequest) -> Awaitable[InferResult]:
    if backend.info.kind is ModelKind.GENERATOR:
        # A sample is sent many times, and must not be timed from the prefix cache.
        parameters = {**sample.parameters, "cache_salt": secrets.token_hex()}
        sample = replace(sample, parameters=parameters)
    return backend.infer(as_request(sample))


def graph_inputs(
    backend: Backend, task: Task | None, samples: Sequence[SampleRequest]
) -> list[Tensors]:
    """Returns the graph's inputs for each run. A generator has none."""
    runs: list[Tensors] = []
    if backend.info.kind is ModelKind.GENERATOR:
        return runs
    for request in map(as_request, samples):
        if isinstance(task, GraphTask) and not request.raw:
            parameters = task.parameters_of(request)
            runs += (task.collate([x]) for x in task.preprocess(request, parameters))
        else:
            if isinstance(backend, ConfiguredBackend):
                backend.reshape_inputs(request.inputs)
            runs.append(request.inputs)
    return runs
