"""Says where a server is ready, and how to call each of its models."""

import json
import shlex
import urllib.parse
from collections.abc import Sequence

from ...core.logs import printable
from ...core.progress import readable_size
from ...protocols.interface import ModelInterface
from ...tasks.registry import TASKS

_TEXT = "A cat sleeps."
_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
# Smaller weights leave too little to save.
_MIN_BYTES_TO_ADVISE = 100_000_000


def announce(url: str, has_key: bool, models: Sequence[ModelInterface]) -> None:
    key = ""
    if has_key:
        key = ' -H "Authorization: Bearer $MLSERVER_OPENVINO_API_KEY"'
    lines = [f"Ready at {url}", f"The base URL for OpenAI's clients is {url}/v1"]
    if has_key:
        lines.append("These requests take the key from MLSERVER_OPENVINO_API_KEY.")
    for model in models:
        task = model.info.task
        kind = task.name if task else "its graph"
        request = shlex.join(["curl", *_request(url, model)]) + key
        lines += [f"{model.name} serves {kind}:", f"  {request}"]
        if (size := model.info.f32_weight_bytes) >= _MIN_BYTES_TO_ADVISE:
            lines.append(
                f"  Its weights take {readable_size(size)} in f32. `--weights int8` "
                f"would save about {readable_size(size * 3 / 4)}, and generate faster."
            )
    print("", *map(printable, lines), "", sep="\n", flush=True)


def _request(url: str, model: ModelInterface) -> list[str]:
    """Returns curl's arguments.

    A model without a built-in task gets a request for its metadata.
    """
    path = f"{url}/v2/models/{urllib.parse.quote(model.name, safe='')}"
    info = model.info.task
    if info is None or info.name not in TASKS:
        return [path]
    if info.takes_chats:
        chat = {"model": model.name, "messages": _CHAT, "max_tokens": 60}
        return [f"{url}/v1/chat/completions", "-d", json.dumps(chat)]
    task = TASKS[info.name]
    if task.example_file:
        return [f"{path}/generate", "--data-binary", f"@{task.example_file}"]
    body = task.example or {spec.name: _TEXT for spec in task.inputs}
    return [f"{path}/generate", "-d", json.dumps(body)]
