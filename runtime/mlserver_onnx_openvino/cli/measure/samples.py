"""The requests that a model is measured on, and what they become at its graph."""

import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.messages import Backend, InferRequest, InferResult
from ...core.tensors import Tensors
from ...pipelines.runner import PipelineRunner
from ...serving.configured import ConfiguredBackend

# A sample waits for as long as the others before it take.
_PATIENCE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Sample:
    inputs: Tensors
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # It is for the graph, past any pipeline.
    raw: bool = False
    # Where it came from, for messages.
    origin: str = ""


def ask(backend: Backend, sample: Sample) -> Awaitable[InferResult]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    inputs, parameters = dict(sample.inputs), dict(sample.parameters)
    return backend.infer(InferRequest("-", inputs, parameters, sample.raw, deadline))


def graph_inputs(
    backend: Backend, pipeline: PipelineRunner | None, samples: Sequence[Sample]
) -> list[Tensors]:
    """One set for each run. There are none for a model that generates text."""
    found: list[Tensors] = []
    for sample in samples:
        if pipeline and pipeline.generator:
            continue
        if pipeline is None or sample.raw:
            inputs = dict(sample.inputs)
            if isinstance(backend, ConfiguredBackend):
                backend.reshape_inputs(inputs)
            found.append(inputs)
        elif task := pipeline.text_task:
            groups = task.texts(sample.inputs, sample.parameters)
            found += (task.collate([text]) for group in groups for text in group)
        else:
            found.append(pipeline.preprocess(sample.inputs, sample.parameters))
    return found
