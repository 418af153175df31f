"""A `curl` command that the model answers, through its pipeline if it has one."""

import contextlib
import json
import shlex
import urllib.parse
from dataclasses import replace

import numpy as np

from ...backends.base import Backend
from ...core.errors import RequestError
from ...protocols.v2.examples import input_entry
from ...tasks.image_classification import ImageClassification
from ...tasks.registry import TASKS
from ...tasks.support.media import input_for
from ..measure.samples import SampleRequest, ask
from ..measure.target import Target


async def curl_command(target: Target, backend: Backend, sample: SampleRequest) -> str:
    arrays = sample.inputs
    if (
        backend.info.task
        and not sample.raw
        and all(a.dtype.hasobject and a.size == 1 for a in arrays.values())
    ):
        values = {name: array.item() for name, array in arrays.items()}
        if any(map(input_for, values.values())):
            # The sample for a user's own pipeline is an image too.
            task = TASKS.get(backend.info.task.name, ImageClassification)
            return _curl(target, "generate", "--data-binary", f"@{task.example_file}")
        flat = {name: value.decode() for name, value in values.items()}
        return _curl(
            target, "generate", "-d", json.dumps(flat | dict(sample.parameters))
        )
    # Random floats would make the command as long as the tensor.
    plain = {
        name: np.ones_like(array)
        if array.dtype.kind == "f" or (array.size > 4096 and not array.dtype.hasobject)
        else array
        for name, array in arrays.items()
    }
    try:
        await ask(backend, replace(sample, inputs=plain))
    except RequestError:
        plain = arrays
    body = {"inputs": [input_entry(name, array) for name, array in plain.items()]}
    action = (
        "infer:raw" if sample.raw and target.source.options.chosen_pipeline else "infer"
    )
    return _curl(target, action, "-d", json.dumps(body, separators=(",", ":")))


def _curl(target: Target, action: str, *options: str) -> str:
    name = urllib.parse.quote(target.name, safe="")
    url = f"http://127.0.0.1:{_port(target)}/v2/models/{name}/{action}"
    return shlex.join(["curl", url, *options])


def _port(target: Target) -> int:
    """Returns the port in the nearest settings.json at or above the model's folder."""
    for folder in (target.home, *target.home.parents[:2]):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads((folder / "settings.json").read_bytes())["http_port"])
    return 8080  # MLServer's default.
