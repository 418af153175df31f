"""Settings for a model, and a request that it answers."""

import gzip
import json
import shlex
import urllib.parse
from typing import Any

import numpy as np

from np_gzip_core.streams import to_base64
from np_gzip_core.tensors import datatype_of, to_bytes

from ...core.errors import RequestError
from ...core.tensors import Array, Tensors
from ...engine.runner import Runner
from ...model_store.settings_files import OUR_RUNTIME
from .subject import CheckedModel

_LONGEST_PLAIN = 64


def suggested_settings(subject: CheckedModel, max_batch_size: int) -> dict[str, Any]:
    values = {"name": subject.name, "implementation": OUR_RUNTIME, **subject.values}
    values.pop("max_batch_size", None)
    return values | ({"max_batch_size": max_batch_size} if max_batch_size else {})


def curl_command(subject: CheckedModel, runner: Runner, sample: Tensors) -> str:
    # Random floats would make the command as long as the tensor.
    inputs = {
        name: np.ones_like(array)
        if array.dtype.kind == "f" or array.size > 4096
        else array
        for name, array in sample.items()
    }
    try:
        runner.run(0, inputs)
    except RequestError:
        inputs = sample
    body = {"inputs": [_entry(name, array) for name, array in inputs.items()]}
    action = "infer:raw" if subject.options.pipeline else "infer"
    return _curl(subject, action, body)


def generate_command(subject: CheckedModel) -> str:
    return _curl(subject, "generate", {"text_input": "Once upon", "max_tokens": 20})


def _curl(subject: CheckedModel, action: str, body: dict[str, Any]) -> str:
    name = urllib.parse.quote(subject.name, safe="")
    url = f"http://127.0.0.1:{_port(subject)}/v2/models/{name}/{action}"
    return shlex.join(["curl", url, "-d", json.dumps(body, separators=(",", ":"))])


def _entry(name: str, array: Array) -> dict[str, Any]:
    entry = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
    if array.size <= _LONGEST_PLAIN:
        plain = {"parameters": {"content_type": "np"}}
        return entry | plain | {"data": array.ravel().tolist()}
    chunk = to_base64(gzip.compress(to_bytes(array), mtime=0))
    return entry | {"parameters": {"content_type": "np_gzip"}, "data": [chunk]}


def _port(subject: CheckedModel) -> int:
    try:
        return int(
            json.loads((subject.home / "settings.json").read_bytes())["http_port"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return 8080  # MLServer's default.
