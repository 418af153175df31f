"""Starts a server, and says how to call each model once it is ready."""

import argparse
import json
import shlex
import tempfile
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from ...core.logs import printable
from ...mlserver_compat.launch import run_server
from ...protocols.interface import ModelInterface
from ...tasks.registry import TASKS
from .targets import root_for

_TEXT = "A cat sleeps."


def serve(options: argparse.Namespace) -> None:
    keys = ("host", "http_port", "grpc_port", "metrics_port")
    settings = {k: v for k in keys if (v := getattr(options, k)) is not None}
    with tempfile.TemporaryDirectory(prefix="mlserver-serve-") as scratch:
        root = root_for(options.targets, Path(scratch), options.revision, options.file)
        run_server(root, settings, _announce)


def _announce(url: str, has_key: bool, models: Sequence[ModelInterface]) -> None:
    key = ""
    if has_key:
        key = ' -H "Authorization: Bearer $MLSERVER_OPENVINO_API_KEY"'
    lines = [f"Ready at {url}"]
    for model in models:
        task = model.info.task
        kind = task.name if task else "its graph"
        request = shlex.join(["curl", *_request(url, model, kind)]) + key
        lines += [f"{model.name} serves {kind}:", f"  {request}"]
    print("", *map(printable, lines), "", sep="\n", flush=True)


def _request(url: str, model: ModelInterface, task: str) -> list[str]:
    """Returns curl's arguments.

    A model without a built-in task gets a request for its metadata.
    """
    path = f"{url}/v2/models/{urllib.parse.quote(model.name, safe='')}"
    if task not in TASKS:
        return [path]
    if file := TASKS[task].example_file:
        return [f"{path}/generate", "--data-binary", f"@{file}"]
    body = TASKS[task].example or {spec.name: _TEXT for spec in TASKS[task].inputs}
    return [f"{path}/generate", "-d", json.dumps(body)]
