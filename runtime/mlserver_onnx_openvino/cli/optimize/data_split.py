"""Divides the samples between calibration and judging."""

import asyncio
import hashlib
import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...backends.base import Backend
from ...config.model_info import ModelKind
from ...core.errors import LoadError, RequestError
from ...core.tensors import Tensors
from ...protocols.v2.replies import output_tensors
from ...tasks.samples import GENERATING
from ..measure.samples import SampleRequest, ask

# A third of the samples calibrate. The other 200 can show that at most one decision in
# 100 changes.
WANTED = 300
_MAX_CALIBRATION_SAMPLES = 128


@dataclass(frozen=True)
class DataSplit:
    calibrating: list[SampleRequest]
    judging: list[SampleRequest]
    # These are the original's answers to `judging`, and to `calibrating`.
    expected: list[Tensors]
    calibrated: list[Tensors]


async def divide(
    samples: Sequence[SampleRequest],
    original: Backend,
    warn: Callable[[str], None],
    calibrates: bool = True,
) -> DataSplit:
    """Splits the samples. No sample is in both parts, not even as a copy."""
    if original.info.kind is ModelKind.GENERATOR:
        samples = [
            replace(s, parameters=GENERATING | dict(s.parameters) | {"temperature": 0})
            for s in samples
        ]
    distinct = list({_content(sample): sample for sample in samples}.values())
    random.Random(0).shuffle(distinct)
    answered = []
    refused = []
    for sample, answer in zip(distinct, await answers(original, distinct), strict=True):
        if isinstance(answer, RequestError):
            refused.append(f"{sample.origin}: {answer}")
        else:
            answered.append((sample, answer))
    if not answered:
        raise LoadError(f"the model refuses every sample, such as {refused[0]}")
    if refused:
        warn(f"{len(refused)} sample(s) are left out as refused, such as {refused[0]}")
    if len(answered) < WANTED:
        warn(
            f"there are {len(answered)} different samples, and {WANTED} are wanted. "
            "With fewer, the agreement is only a rough guide"
        )
    count = min((len(answered) + 1) // 3, _MAX_CALIBRATION_SAMPLES) if calibrates else 0
    kept, kept_answers = map(list, zip(*answered, strict=True))
    return DataSplit(
        kept[:count], kept[count:], kept_answers[count:], kept_answers[:count]
    )


async def answers(
    backend: Backend, samples: Sequence[SampleRequest], callers: int = 8
) -> list[Tensors | RequestError]:
    turns = asyncio.Semaphore(callers)

    async def answer(sample: SampleRequest) -> Tensors | RequestError:
        async with turns:
            try:
                return output_tensors(await ask(backend, sample))
            except RequestError as error:
                return error

    return await asyncio.gather(*map(answer, samples))


def _content(sample: SampleRequest) -> bytes:
    arrays = sorted(sample.inputs.items())
    plain = [
        (n, a.shape, a.tolist() if a.dtype.hasobject else a.tobytes())
        for n, a in arrays
    ]
    return hashlib.blake2b(pickle.dumps(plain)).digest()
