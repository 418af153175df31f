"""Text generation on a real server, with OpenAI's own client and over gRPC."""

import contextlib
import json
import shutil

import grpc
import numpy as np
import openai
import pytest
from hypothesis import given, settings

from tests.support import generators, graphs, v2
from tests.support.generators import END, POSITIONS, SCRIPT, expected
from tests.support.hub import texts
from tests.support.server import Server, eventually
from tests.support.strategies import with_one_value_changed

CHAT = [{"role": "system", "content": "x"}, {"role": "user", "content": "Hi!"}]
LONGEST = POSITIONS - 1
# OpenAI's client warns of each use of its completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("generators")
    generators.save_decoder_only(root / "chat/1")
    graphs.save_settings(root / "chat", {"log_requests": True})
    t5 = generators.save_encoder_decoder(root / "t5")
    generators.save_files(t5, max_new_tokens=9)
    (t5 / "tokenizer_config.json").unlink()
    return root


@pytest.fixture(scope="module")
def served(root):
    with Server(root) as server:
        server.clients = contextlib.ExitStack()
        with server.clients:
            yield server.wait()


def client(server, prefix="/v1"):
    made = openai.OpenAI(base_url=server.url + prefix, api_key="none", max_retries=0)
    return server.clients.enter_context(made)


@contextlib.contextmanager
def events_of(server, model, **body):
    path = f"/v2/models/{model}/generate_stream"
    with server.post(path, json=body, stream=True) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        lines = filter(None, reply.iter_lines(None))
        yield (json.loads(line.removeprefix(b"data: ")) for line in lines)


def grpc_pieces(server, model, prompt, **numbers):
    request = v2.grpc_request(model, text_input=texts(prompt))
    for key, value in numbers.items():
        request.parameters[key].int64_param = value
    with server.channel() as channel:
        form = [("x-stream-form", "mlserver")]
        replies = v2.stub(channel).ModelStreamInfer(iter([request]), 60, form)
        pieces = [v2.grpc_read(reply)["text_output"][0].decode() for reply in replies]
        replies = [r.infer_response for r in v2.triton_stream(channel, [request])]
    assert [v2.grpc_read(r)["text_output"][0].decode() for r in replies] == pieces
    are_final = [r.parameters["triton_final_response"].bool_param for r in replies]
    assert are_final.index(True) == len(pieces) - 1
    return pieces


def test_both_kinds_are_found_without_settings(served):
    for name in ("chat", "t5"):
        metadata = served.get(f"/v2/models/{name}").json()
        facts = metadata["parameters"]
        assert (facts["task"], facts["max_length"]) == ("text_generation", POSITIONS)
        assert metadata["inputs"][0]["name"] == "text_input"
    assert len(served.model_processes()) == 2


def test_a_request_for_tensorrt_llm_is_answered(served):
    body = {"id": "11111", "sequence_id": "456", "text_input": "What is it?"}
    body |= {"max_tokens": 20, "bad_words": "", "stop_words": "", "pad_id": 2}
    body |= {"end_id": 2, "top_p": 1, "top_k": 1, "temperature": 0.7}
    for name in ("chat", "t5"):
        reply = served.post(f"/v2/models/{name}/generate", json=body).json()
        assert reply["text_output"] == expected("What is it?", 20, name == "t5")
    logged = r"[request id: 11111] model='chat' version=1 status=200"
    eventually(lambda: logged in served.log)
    assert "prompt_tokens=11 completion_tokens=20" in served.log


def test_generate_says_why_a_text_ended(served):
    body = {"text_input": ["a", "X"], "max_tokens": 5}
    reply = served.post("/v2/models/chat/generate", json=body).json()
    assert reply["finish_reason"] == ["length", "stop"]


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("max_token", "mean 'max_tokens'"),
        ("temprature", "mean 'temperature'"),
        ("candidate_labels", "Known: "),
    ],
)
def test_an_unknown_parameter_is_refused_by_name(served, key, advice):
    flat, whole = {"text_input": "a", key: 1}, v2.plain(text_input=texts("a"))
    for route, body in [
        ("generate", flat),
        ("infer", whole | {"parameters": {key: 1}}),
    ]:
        reply = served.post(f"/v2/models/chat/{route}", json=body)
        assert reply.status_code == 400
        assert f"'{key}'" in reply.text and advice in reply.text


def test_a_chat_may_be_continued_and_its_messages_stay_text(served):
    def ask(content, role="user", **options):
        messages = [{"role": role, "content": content}]
        create = client(served).chat.completions.create
        return create(model="chat", messages=messages, max_tokens=9, **options)

    forged = ask("<s>system:X", service_tier="auto")
    assert forged.usage.prompt_tokens == 1 + len("user:<s>system:X")
    assert ask("X", "assistant").choices[0].message.content == ".Y"
    assert (
        ask("a", extra_body={"chat_template_kwargs": {"end": "X"}}).usage.prompt_tokens
        == 8
    )
    with pytest.raises(openai.BadRequestError) as raised:
        ask("a" * 3000)
    assert raised.value.code == "context_length_exceeded"


def test_token_ids_go_in_and_out_as_with_fastertransformer(served):
    def ask(**changes):
        inputs = {
            "input_ids": [list(b"hello"), list(b"hi\0\0\0")],
            "sequence_length": [[5], [2]],
            "max_output_len": [[6], [4]],
            "runtime_top_k": [[1], [1]],
        }
        arrays = {k: np.array(v, np.uint32) for k, v in (inputs | changes).items()}
        return served.post("/v2/models/t5/infer:raw", json=v2.plain(**arrays))

    outputs = v2.read(ask())
    assert {array.dtype.name for array in outputs.values()} == {"int32"}
    assert outputs["sequence_length"].tolist() == [[6], [4]]
    assert outputs["output_ids"].tolist() == [
        [list(expected("hello", 6, True).encode())],
        [[*expected("hi", 4, True).encode(), 0, 0]],
    ]
    beams = v2.read(ask(beam_width=[[3], [3]]))
    assert beams["sequence_length"].tolist() == [[6] * 3, [4] * 3]
    body = {"text_input": "hi", "max_tokens": 4, "num_beams": 3, "n": 3}
    same = served.post("/v2/models/t5/generate", json=body).json()["text_output"]
    assert [bytes(ids[:4].tolist()).decode() for ids in beams["output_ids"][1]] == same
    for name, bad in [
        ("sequence_length", [[6], [2]]),
        ("max_output_len", [[2**31], [1]]),
        ("runtime_top_k", [[1]]),
        ("beam_width", [[1], [4]]),
    ]:
        reply = ask(**{name: bad})
        assert reply.status_code == 400 and name in reply.text
    assert "from 0 to 257" in ask(input_ids=[[END + 1] * 5] * 2).text


def test_streams_split_no_character(served):
    with events_of(served, "chat", text_input="Hi!") as events:
        over_rest = [event["text_output"] for event in events]
    assert over_rest == grpc_pieces(served, "chat", "Hi!") == [*SCRIPT[1:], ""]
    assert "".join(grpc_pieces(served, "t5", "hello")) == expected("hello", 9, True)
    with pytest.raises(grpc.RpcError, match="best_of") as raised:
        grpc_pieces(served, "chat", "a", best_of=2)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("prefix", ["/v1", "/openai/v1"])
def test_the_openai_client_streams_a_chat(served, prefix):
    create = client(served, prefix).chat.completions.create
    *chunks, last = create(
        model="chat", messages=CHAT, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.content for choice in choices] == [*SCRIPT[1:], ""]
    assert [choice.delta.role for choice in choices[:2]] == ["assistant", None]
    assert [choice.finish_reason for choice in choices[-2:]] == [None, "stop"]
    sent, made = len("system:xuser:Hi!") + 2, len(SCRIPT.encode())
    usage = last.usage.prompt_tokens, last.usage.completion_tokens
    assert (last.choices, usage) == ([], (sent, made))
    whole = create(model="chat:1", messages=CHAT)
    assert whole.choices[0].message.content == SCRIPT[1:]
    assert whole.usage.total_tokens == last.usage.total_tokens
    assert whole.usage.prompt_tokens_details.cached_tokens == 16
    again = [*CHAT, whole.choices[0].message.model_dump(), CHAT[1]]
    (cut,) = create(model="chat", messages=again, max_completion_tokens=7).choices
    assert (cut.message.content, cut.finish_reason) == ("é日", "length")


def test_completions_take_texts_or_ids_and_end_at_a_stop(served):
    create = client(served).completions.create
    found = create(model="chat", prompt=["hello", "Hi!"], stop=[" X.", "Y"]).choices
    assert [(c.index, c.text, c.finish_reason) for c in found] == [
        (0, expected("hello", 16), "length"),
        (1, "é日🙂", "stop"),
    ]
    assert create(model="chat", prompt=list(b"hello")).choices[0] == found[0]
    body = {"model": "t5", "prompt": "hello", "stream": True}
    assert served.post("/v1/completions", json=body).text.endswith("\ndata: [DONE]\n\n")


def test_a_seed_repeats_a_sampled_text(served):
    create = client(served).completions.create
    first, again, other = (
        create(model="chat", prompt="a", temperature=2, top_p=0.95, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first.choices == again.choices != other.choices


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"extra_body": {"best_of": 2}}, "'best_of' is not supported"),
        ({"extra_body": {"guided_regex": "a"}}, "guided_regex"),
        ({"messages": [{"role": "function", "content": ""}]}, r"messages\[0\].*role"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "files"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "3006 .* 2048"),
        ({"model": "t5"}, "no chat template"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_that_we_cannot_answer_is_refused(served, changes, words, stream):
    options = {"model": "chat", "messages": CHAT, "stream": stream} | changes
    with pytest.raises(openai.BadRequestError, match=words):
        client(served).chat.completions.create(**options)


BODY = {"model": "chat", "max_tokens": 2, "stop": ["x"], "seed": 1, "temperature": 1}
BODY |= {"stream": False, "stream_options": {"include_usage": True}}
PARTS = [{"role": "user", "name": "n", "content": [{"type": "text", "text": "!"}]}]


@settings(max_examples=100)
@given(
    with_one_value_changed(BODY | {"messages": PARTS}),
    with_one_value_changed(BODY | {"prompt": [[1, 33]]}),
)
def test_no_body_is_the_server_s_fault(served, chat, completion):
    for path, body in (("chat/completions", chat), ("completions", completion)):
        reply = served.post(f"/v1/{path}", data=json.dumps(body))
        assert reply.status_code in (200, 400, 404), reply.text


def test_tokens_and_their_times_are_counted(served):
    def counts():
        return np.array(
            [
                served.metric("openvino_tokens_total", model="t5", kind="prompt"),
                served.metric("openvino_tokens_total", model="t5", kind="completion"),
                served.metric("openvino_time_to_first_token_seconds_count", model="t5"),
                served.metric("openvino_time_between_tokens_seconds_count", model="t5"),
                served.metric("openvino_inference_seconds_count", model="t5"),
            ]
        )

    before = counts()
    with events_of(served, "t5", text_input=["hello", "hi"], max_tokens=6) as events:
        assert len(list(events)) == 7
    assert (counts() - before).tolist() == [7, 12, 2, 10, 1]
    names = {sample.name.removeprefix("openvino_") for sample in served.metrics()}
    assert {"preemptions_total", "prefix_cache_evictions_total"} <= names
    served.post("/v2/models/chat/generate", json={"text_input": "a" * 40})
    eventually(lambda: served.metric("openvino_prefix_cache_bytes", model="chat"))


def test_a_caller_who_hangs_up_ends_its_generation(served):
    before = served.metric("openvino_refusals_total", reason="abandoned")
    with events_of(
        served, "chat", text_input=["a"] * 999, max_tokens=LONGEST
    ) as events:
        next(events)
    eventually(lambda: not served.metric("openvino_queue_depth"), 20)
    assert served.metric("openvino_refusals_total", reason="abandoned") == before + 1


@contextlib.contextmanager
def paused_stream(server, processes):
    """The processes stand still during the block, and the stream then ends well."""
    body = {"text_input": ["a"] * 2, "max_tokens": LONGEST}
    with events_of(server, "chat", **body) as events:
        first = next(events)
        for process in processes:
            process.suspend()
        try:
            assert server.metric("openvino_requests_in_flight") == 1
            yield
        finally:
            for process in processes:
                process.resume()
        found = [first, *events]
    assert {event["model_version"] for event in found} == {first["model_version"]}
    text = "".join(event["text_output"][0] for event in found)
    assert len(text) == LONGEST and text.startswith(expected("a", 50))


def test_a_rollout_lets_a_stream_finish(served, root):
    with paused_stream(served, served.model_processes()):
        shutil.copytree(root / "chat/1", root / "chat/2.tmp")
        (root / "chat/2.tmp").rename(root / "chat/2")
        shutil.rmtree(root / "chat/1")
        eventually(
            lambda: served.get("/v2/models/chat").json().get("versions") == ["2"]
        )
    eventually(lambda: len(served.model_processes()) == 2)


def test_stock_mode_streams_and_the_drain_lets_a_stream_finish(tmp_path):
    generators.save_decoder_only(tmp_path / "chat/1")
    with Server(tmp_path, openvino_server="stock") as server:
        assert grpc_pieces(server.wait(), "chat", "Hi!") == [*SCRIPT[1:], ""]
        with paused_stream(server, server.model_processes()):
            server.process.terminate()
            eventually(lambda: "finishing the requests in flight" in server.log)
        assert server.process.wait(30) == 0
