"""Synthetic requests of a typical size, for when the user has given no samples."""

from collections.abc import Iterator

from ...backends.base import Backend
from ...config.model_info import ModelInfo, ModelKind
from ...core import strings
from ...core.errors import RequestError
from ...engine.plan import ExecutionPlan
from ...engine.typical_inputs import enlarged
from ...tasks.registry import TASKS
from ...tasks.samples import SAMPLE_TEXTS, filled, sample_image
from .samples import SampleRequest, ask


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
        sizes = [probe] if keeps_shapes else [enlarged(probe, plan), probe]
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
