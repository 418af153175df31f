"""Synthetic requests of a typical size, for when the user has given no samples."""

from collections.abc import Iterator

import numpy as np

from ...backends.base import Backend
from ...config.model_info import ModelInfo, ModelKind
from ...core import strings
from ...core.errors import RequestError
from ...core.tensors import Array, Tensors, TensorSpec
from ...engine.plan import ExecutionPlan
from ...tasks.registry import TASKS
from ...tasks.samples import SAMPLE_TEXTS, filled, sample_image
from .samples import SampleRequest, ask

IMAGE_SIDE = 224
TOKENS = 128


async def synthetic_requests(
    backend: Backend, plan: ExecutionPlan, keeps_shapes: bool = False
) -> list[SampleRequest]:
    """Returns the most realistic requests that the model answers, or none.

    `keeps_shapes` means that the user has chosen the shapes of the plan's samples.
    """
    info = backend.info
    choices = list[list[SampleRequest]]()
    has_pipeline = bool(info.task)
    if has_pipeline and (info.kind is ModelKind.GENERATOR or not keeps_shapes):
        choices += _for_pipeline(info)
    if plan.samples and info.kind is not ModelKind.GENERATOR:
        probe = strings.to_bytes(plan.samples[-1].inputs)
        sizes = [probe] if keeps_shapes else [_enlarged(probe, plan), probe]
        choices += ([SampleRequest(inputs, raw=has_pipeline)] for inputs in sizes)
    for samples in choices:
        try:
            for sample in samples:
                await ask(backend, sample)
        except RequestError:
            continue
        return samples
    return []


def _for_pipeline(info: ModelInfo) -> Iterator[list[SampleRequest]]:
    if info.task and (task := TASKS.get(info.task.name)):
        yield [SampleRequest(*request) for request in task.sample_requests()]
        return
    # A user's pipeline may take either kind of bytes, so both are offered.
    specs = info.signature.inputs
    if not any("image" in spec.name for spec in specs):
        yield [SampleRequest(filled(specs, text.encode())) for text in SAMPLE_TEXTS]
    if image := sample_image():
        yield [SampleRequest(filled(specs, image))]


def _enlarged(probe: Tensors, plan: ExecutionPlan) -> Tensors:
    """Enlarges a probe, which is as small as the graph allows, to a realistic size."""
    has_tokens = "input_ids" in probe
    limits = [limit.longest for limit in plan.guards.length_limits]

    def enlarge(spec: TensorSpec) -> Array:
        array = probe[spec.name]
        if spec.shape is None or not array.size or (array.ndim != 4 and not has_tokens):
            return array
        typical = min([TOKENS, *limits]) if has_tokens else IMAGE_SIDE
        shape = list(array.shape)
        for axis in range(1, array.ndim):
            # An axis of size 3 holds the colours. The sides of a probe are longer.
            if spec.shape[axis] == -1 and (has_tokens or shape[axis] != 3):
                shape[axis] = max(shape[axis], typical)
        return np.resize(array, shape)

    return {spec.name: enlarge(spec) for spec in plan.signature.inputs}
