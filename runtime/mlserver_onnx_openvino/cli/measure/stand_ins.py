"""Made-up requests of a usual size, for when the user has given none."""

import io
from collections.abc import Iterator

import numpy as np

from ...core import strings
from ...core.errors import RequestError
from ...core.messages import Backend, ModelInfo
from ...core.tensors import Array, Tensors, TensorSpec
from ...engine.plan import ExecutionPlan
from .samples import Sample, ask

PICTURE_SIDE, TOKENS = 224, 128
# How many tokens a generator makes for a sample that does not say. They are greedy, so
# that two forms of it can be compared.
GENERATING = {"max_tokens": 32, "temperature": 0}
_SENTENCES = (
    "The library on the market square will stay open until nine on Fridays.",
    "After a dry summer, the river was so low that the ferry could not run.",
    "She repaired the clock with a spring that she had found in an old camera.",
    "Most of the guests arrived by train, and walked the last mile in the rain.",
)
# About 15 to 130 tokens, and 50 on average.
_TEXTS = [
    " ".join((_SENTENCES * 2)[i % 4 :][:n])
    for i, n in enumerate((2, 1, 4, 2, 8, 1, 3, 5))
]


async def stand_ins(
    backend: Backend, plan: ExecutionPlan, keeps_shapes: bool = False
) -> list[Sample]:
    """The most lifelike that the model answers, or none.

    `keeps_shapes` says that the user has chosen the shapes of the plan's samples.
    """
    info, choices = backend.info, list[list[Sample]]()
    has_pipeline = bool(info.task and not info.task.problem)
    if has_pipeline and (info.max_sequences or not keeps_shapes):
        choices += _for_pipeline(info)
    if plan.samples and not info.max_sequences:
        probe = strings.to_bytes(plan.samples[-1].inputs)
        forms = [probe] if keeps_shapes else [_enlarged(probe, plan), probe]
        choices += ([Sample(inputs, raw=has_pipeline)] for inputs in forms)
    for samples in choices:
        try:
            for sample in samples:
                await ask(backend, sample)
        except RequestError:
            continue
        return samples
    return []


def _for_pipeline(info: ModelInfo) -> Iterator[list[Sample]]:
    """A user's pipeline may take either kind of bytes, so both are offered."""
    specs, parameters = info.signature.inputs, GENERATING if info.max_sequences else {}
    if not any("image" in spec.name for spec in specs):
        yield [Sample(_filled(specs, text.encode()), parameters) for text in _TEXTS]
    if picture := _picture():
        yield [Sample(_filled(specs, picture), parameters)]


def _filled(specs: tuple[TensorSpec, ...], content: bytes) -> Tensors:
    return {
        spec.name: np.full(
            [abs(size) for size in spec.shape or ()],
            content if spec.datatype == "BYTES" else 1,
            spec.dtype,
        )
        for spec in specs
    }


def _picture() -> bytes | None:
    try:
        from PIL import Image
    except ImportError:
        return None
    colours = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _enlarged(probe: Tensors, plan: ExecutionPlan) -> Tensors:
    """A probe is as small as the graph allows, and says little about real requests."""
    has_tokens = "input_ids" in probe
    limits = [limit.longest for limit in plan.guards.length_limits]

    def enlarge(spec: TensorSpec) -> Array:
        array = probe[spec.name]
        if spec.shape is None or not array.size or (array.ndim != 4 and not has_tokens):
            return array
        usual = min([TOKENS, *limits]) if has_tokens else PICTURE_SIDE
        shape = list(array.shape)
        for axis in range(1, array.ndim):
            # A probe has three colours, and sides that are longer.
            if spec.shape[axis] == -1 and (has_tokens or shape[axis] != 3):
                shape[axis] = max(shape[axis], usual)
        return np.resize(array, shape)

    return {spec.name: enlarge(spec) for spec in plan.signature.inputs}
