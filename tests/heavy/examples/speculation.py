"""A real model in 8 bits, on our operators: no guess and no crowd changes an answer."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import exports, graphs
from tests.support.footprint import COMMAND
from tests.support.server import Server

_CODE = "def area(w, h):\n    if w < 0 or h < 0:\n        return 0\n    return w * h\n"
QUESTIONS = [
    "Why do leaves turn yellow in autumn?",
    f"Rename w to width and h to height:\n```python\n{_CODE}```",
    "The ferry leaves Oban at nine and reaches Mull at ten. When does it leave?",
]
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
PARAMETERS = [
    {"temperature": 0, "logprobs": True, "top_logprobs": 2},
    {"temperature": 0.8, "seed": 7, "top_p": 0.9, "n": 2},
    {"temperature": 0, "frequency_penalty": 0.4, "stop": ["return w", "light"]},
    {
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"schema": _PERSON}},
    },
]


def check(root):
    command = [COMMAND, "pull", exports.SMOL, "--weights", "int8", "--output"]
    folder = str(exports.make_once(root / "smollm2-int8", command))
    pipelines = {
        "plain": {"speculation": False, "prefix_cache": False},
        "look-up": {},
        "draft": {"draft_model": folder},
    }
    requests = list(itertools.product(QUESTIONS, PARAMETERS))
    with tempfile.TemporaryDirectory() as scratch:
        for name, pipeline in pipelines.items():
            extra = {"pipeline": pipeline}
            graphs.save_settings(Path(scratch, name), extra, {"uri": folder})
        with Server(scratch) as server, ThreadPoolExecutor(4) as pool:
            server.wait(seconds=900)
            expected = [_ask(server, "plain", *request) for request in requests]
            for name in ("look-up", "draft"):
                facts = server.get(f"/v2/models/{name}").json()["parameters"]
                assert facts["native_operators"], facts
                alone = [_ask(server, name, *request) for request in requests]
                crowd = [pool.submit(_ask, server, name, *each) for each in requests]
                assert alone == [each.result() for each in crowd] == expected, name
                accepted = server.metric("openvino_accepted_tokens_total", model=name)
                assert accepted, f"{name} has made no right guess"
                print(
                    f"int8 with {name}: {len(requests)} answers are unchanged, alone "
                    f"and in a crowd, with {accepted:.0f} right guesses"
                )


def _ask(server, model, question, parameters):
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "max_tokens": 80, **parameters}
    reply = server.http.post(f"{server.url}/v1/chat/completions", json=body)
    reply.raise_for_status()
    return reply.json()["choices"]
