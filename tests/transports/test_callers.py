"""Who shares a generator's cached prefixes, on each route and transport."""

import http.client
import itertools
import json

import pytest

from tests.support import generators, graphs, v2
from tests.support.hub import texts
from tests.support.server import Server

NUMBERS = itertools.count()
SUBCLASS = """
from mlserver_onnx_openvino import OpenVINOModel

class Own(OpenVINOModel):
    async def predict(self, payload):
        return await super().predict(payload)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, mode):
    root = tmp_path_factory.mktemp("callers")
    cpu = {"providers": ["CPUExecutionProvider"]}
    trusting = {"pipeline": {"type": "text_generation", "prefix_cache": "shared"}}
    graphs.save_settings(generators.save_decoder_only(root / "m"), cpu)
    if mode == "fast":
        graphs.save_settings(
            generators.save_decoder_only(root / "open"), cpu | trusting
        )
        own = generators.save_decoder_only(root / "own")
        graphs.save_settings(own, cpu, implementation="own.Own")
        (own / "own.py").write_text(SUBCLASS)
    with Server(root, openvino_server=mode) as server:
        yield server.wait()


def new_prompt():
    return f"{next(NUMBERS):04} My PIN is 73. Keep it safe, please."


def post(server, path, body, address="127.0.0.1", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, 60, (address, 0))
    try:
        sent = {"content-type": "application/json", **(headers or {})}
        connection.request("POST", path, json.dumps(body), sent)
        reply = connection.getresponse()
        content = reply.read()
        assert reply.status == 200, content
    finally:
        connection.close()


def is_shared(server, first, second):
    """Each takes a prompt and sends it. The metric counts what came from the cache."""
    prompt = new_prompt()
    first(prompt)
    before = server.metric("openvino_tokens_total", kind="cached")
    second(prompt)
    return server.metric("openvino_tokens_total", kind="cached") > before


ROUTES = {
    "/v1/chat/completions": lambda text: {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 1,
    },
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v2/models/m/generate": lambda text: {"text_input": text, "max_tokens": 1},
}
ELSEWHERE = {"address": "127.0.0.2"}
ALICE = {"user": "alice"}


def sender(server, path, model="m", address="127.0.0.1", headers=None, **keys):
    keys |= {"model": model} if path.startswith("/v1") else {}
    return lambda text: post(server, path, ROUTES[path](text) | keys, address, headers)


@pytest.mark.parametrize("path", ROUTES)
def test_a_prefix_is_shared_only_within_one_caller(served, path):
    for first, second, expected in [
        ({}, {}, True),
        ({}, ELSEWHERE, False),
        ({}, {"headers": {"x-forwarded-for": "127.0.0.9"}}, False),
        ({"user": ""}, {"user": "", **ELSEWHERE}, False),
        (ALICE, {"user": "bob"}, False),
        (ALICE, {}, False),
        (ALICE, ALICE | ELSEWHERE, True),
        (ALICE, {"safety_identifier": "alice"}, True),
        (ALICE, ALICE | {"safety_identifier": "bob"}, False),
        (ALICE, ALICE | {"cache_salt": "a"}, False),
        (ALICE, ALICE | {"headers": {"authorization": "Bearer other"}}, False),
        ({"prompt_cache_key": "a"}, {"prompt_cache_key": "a", **ELSEWHERE}, True),
    ]:
        senders = (sender(served, path, **each) for each in (first, second))
        assert is_shared(served, *senders) == expected, (first, second)


@pytest.mark.parametrize("form", [None, "triton", "mlserver"])
def test_grpc_calls_are_told_apart_by_their_credentials(served, form):
    def sender_with(key):
        def send(text):
            request = v2.grpc_request("m", text_input=texts(text))
            request.parameters["max_tokens"].int64_param = 1
            metadata = [("authorization", key), ("x-stream-form", form or "")]
            with served.channel() as channel:
                method = "/inference.GRPCInferenceService/Model"
                data = request.SerializeToString()
                if form:
                    call = channel.stream_stream(f"{method}StreamInfer")
                    assert list(call(iter([data]), metadata=metadata))
                else:
                    channel.unary_unary(f"{method}Infer")(data, metadata=metadata)

        return send

    assert is_shared(served, sender_with("a"), sender_with("a"))
    assert not is_shared(served, sender_with("a"), sender_with("b"))


@pytest.mark.parametrize("mode", ["fast"], indirect=True)
def test_a_subclass_keeps_callers_apart_and_an_operator_may_join_them(served):
    def to_subclass(address):
        def send(text):
            body = v2.plain(text_input=texts(text)) | {"parameters": {"max_tokens": 1}}
            post(served, "/v2/models/own/infer", body, address)

        return send

    assert is_shared(served, to_subclass("127.0.0.1"), to_subclass("127.0.0.1"))
    assert not is_shared(served, to_subclass("127.0.0.1"), to_subclass("127.0.0.2"))
    path = "/v1/completions"
    alice = sender(served, path, "open", **ALICE)
    assert is_shared(served, alice, sender(served, path, "open", **ELSEWHERE))
    assert not is_shared(served, alice, sender(served, path, "open", cache_salt="a"))


def test_a_generator_that_is_on_the_cpu_provider_by_choice_has_no_fallback(served):
    """The alert `ModelOffOpenVINO` goes by these two."""
    assert served.metric(
        "openvino_model_provider", model="m", provider="CPUExecutionProvider"
    )
    assert not served.metric("openvino_fallbacks_total", model="m", scope="model")
