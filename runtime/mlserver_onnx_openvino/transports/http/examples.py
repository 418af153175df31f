"""Requests that the served models answer, for the OpenAPI document."""

import math
from collections.abc import Sequence
from typing import Any

from np_gzip_core.streams import to_base64

from ...core.strings import encoded
from ...core.tensors import TensorSpec
from ...protocols.interface import ModelInterface
from ...protocols.v2.examples import input_entry
from ...tasks.registry import TASKS
from ...tasks.samples import filled

Json = dict[str, Any]
_TEXT = "A cat sleeps."
# An example is made on the event loop.
_MAX_VALUES = 1 << 20


def model_for(
    tasks: Sequence[str], models: Sequence[ModelInterface]
) -> ModelInterface | None:
    """Returns a model of the first task that has any, preferably one that chats."""
    for name in tasks:
        served = [m for m in models if m.info.task and m.info.task.name == name]
        chatting = [m for m in served if m.info.task and m.info.task.takes_chats]
        if served:
            return (chatting or served)[0]
    return None


def flat_example(model: ModelInterface) -> Json:
    """Returns a body for `generate`."""
    info = model.info
    task = TASKS.get(info.task.name) if info.task else None
    if task is None:
        return v2_example(info.signature.inputs)
    if task.example_file:
        inputs, _ = task.sample_requests()[0]
        return {name: to_base64(files[0]) for name, files in inputs.items()}
    return dict(task.example) or {spec.name: _TEXT for spec in task.inputs}


def infer_example(model: ModelInterface) -> Json:
    flat = flat_example(model)
    if not (model.info.task and model.info.task.name in TASKS):
        return flat
    inputs = []
    for spec in model.info.signature.all_inputs:
        if texts := flat.pop(spec.name, None):
            values = encoded([texts] if isinstance(texts, str) else texts)
            inputs.append(input_entry(spec.name, values))
    return {"inputs": inputs, "parameters": flat}


def v2_example(specs: Sequence[TensorSpec]) -> Json:
    """Each free dimension is 1, and so is each number."""
    if sum(abs(math.prod(spec.shape or ())) for spec in specs) > _MAX_VALUES:
        return {"inputs": []}
    tensors = filled(specs, _TEXT.encode())
    return {"inputs": [input_entry(name, array) for name, array in tensors.items()]}
