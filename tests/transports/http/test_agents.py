"""Tools, schemas, log-probabilities and Responses, with OpenAI's own client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings

from mlserver_onnx_openvino.transports.http.routes import CODECS
from tests.support import hub, tools
from tests.support.server import Server
from tests.support.strategies import with_one_value_changed
from tests.support.tools import CITY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
WEATHER = {"name": "weather", "description": "The weather", "parameters": CITY}
TOOLS, FLAT_TOOLS = (
    [{"type": "function", "function": WEATHER}],
    [WEATHER | {"type": "function"}],
)
USER = [{"role": "user", "content": "Is it cold?"}]
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CHAT = {
    "model": "m",
    "messages": [
        *USER,
        {"role": "assistant", "tool_calls": [{"id": "a", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": "3 degrees"},
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "max_tokens": 2,
    "logit_bias": {"97": 1},
    "logprobs": True,
}
RESPONSE = {
    "model": "m",
    "input": [
        *USER,
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "3 degrees"},
    ],
    "tools": FLAT_TOOLS,
    "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}},
    "max_output_tokens": 2,
}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_cold: bool


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    tools.save(root / "m")
    template = (
        "{{ reasoning_effort }}{{ enable_thinking }}"
        "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    )
    config = {"chat_template": template, "add_bos_token": True, "bos_token": "<s>"}
    hub.write(tools.save(root / "thinker"), tokenizer_config=config)
    with Server(root) as server:
        yield server.wait()


@pytest.fixture
def client(served):
    with openai.OpenAI(
        base_url=f"{served.url}/v1", api_key="none", max_retries=0
    ) as made:
        yield made


def prompt_of(served, **body):
    tokens = served.post("/tokenize", json={"model": "m", **body}).json()["tokens"]
    return served.post("/detokenize", json={"model": "m", "tokens": tokens}).json()[
        "prompt"
    ]


def test_a_chat_s_call_is_the_same_streamed_and_can_be_sent_back(client, served):
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    whole = client.chat.completions.create(model="m", messages=USER, tools=TOOLS)
    with client.chat.completions.stream(
        model="m", messages=USER, tools=strict, parallel_tool_calls=False
    ) as stream:
        streamed = stream.get_final_completion()
    for reply, content in ((whole, "X.Y"), (streamed, "")):
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or "") == (
            "tool_calls",
            content,
        )
        assert choice.message.reasoning_content == "Which city?"
        assert (call.function.name, call.function.arguments) == tuple(CALL.values())
        result = {"role": "tool", "tool_call_id": call.id, "content": "3 degrees"}
        messages = [*USER, choice.message.model_dump(), result]
        prompt = prompt_of(served, messages=messages, tools=TOOLS)
        assert '"arguments": {"city": "Oslo"}' in prompt and "tool:3 degrees" in prompt
    unused = client.chat.completions.create(
        model="m", messages=USER, tools=TOOLS, tool_choice="none"
    )
    assert unused.choices[0].message.tool_calls is None


def test_a_call_s_arguments_come_in_pieces(client):
    chunks = client.chat.completions.create(
        model="m", messages=USER, tools=TOOLS, stream=True
    )
    first, last = [
        c for chunk in chunks for c in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (first.function.name, first.function.arguments) == ("weather", '{"city": ')
    assert (last.id, last.function.name, last.function.arguments) == (
        None,
        None,
        '"Oslo"}',
    )
    events = client.responses.create(
        model="m", input="hi", tools=FLAT_TOOLS, stream=True
    )
    deltas = [e.delta for e in events if e.type.endswith("arguments.delta")]
    assert deltas == ['{"city": ', '"Oslo"}']


def test_codex_s_keys_are_accepted(client):
    reply = client.responses.create(
        model="m",
        instructions="Be brief.",
        input=[{"role": "developer", "content": "Really."}, *USER],
        tools=FLAT_TOOLS,
        text={"verbosity": "low"},
        reasoning={"effort": "medium", "summary": "auto"},
        prompt_cache_key="a",
        extra_body={"client_metadata": {"installation": "b"}},
    )
    assert [item.type for item in reply.output].count("function_call") == 1


def test_a_function_in_a_namespace_is_called_and_sent_back(client):
    space = {"type": "namespace", "name": "sky", "description": "", "tools": FLAT_TOOLS}
    asking = {"model": "m", "tools": [space], "parallel_tool_calls": False}
    call = client.responses.create(input="hi", tool_choice="required", **asking).output[
        -1
    ]
    assert (call.namespace, call.name) == ("sky", "weather")
    sent = call.model_dump(exclude_none=True)
    with_it, without = (
        client.responses.create(input=[*USER, item], max_output_tokens=1, **asking)
        for item in (sent, sent | {"namespace": None})
    )
    assert with_it.usage.input_tokens - without.usage.input_tokens == len("sky.")


def test_reasoning_and_its_effort_reach_the_template(served):
    answer = {"role": "assistant", "content": "a", "reasoning": "Because."}
    body = {"model": "thinker", "messages": [*USER, answer, *USER], "max_tokens": 1}
    counts = [
        served.post("/v1/chat/completions", json=body | effort).json()["usage"]
        for effort in ({}, {"reasoning_effort": "none"})
    ]
    assert counts[0]["prompt_tokens"] == len("Is it cold?" * 2 + "Because.a")
    assert counts[1]["prompt_tokens"] - counts[0]["prompt_tokens"] == len("noneFalse")


def test_a_prompt_is_cut_and_framed_as_vllm_s_keys_say(served):
    def answer(prompt, **keys):
        body = {"model": "m", "prompt": prompt, "max_tokens": 4, **keys}
        reply = served.post("/v1/completions", json=body).json()
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]

    assert answer("abcdef", truncate_prompt_tokens=2) == answer("ef")
    assert answer([97, 98, 99], truncate_prompt_tokens=2) == answer([98, 99])
    assert answer("a" * 10**6, truncate_prompt_tokens=3) == answer("aaa")
    framed = {"model": "thinker"}
    assert answer("ab", **framed)[1] == 3
    assert answer("ab", add_special_tokens=False, **framed)[1] == 2


def test_the_metadata_says_which_form_calls_have(served):
    for name, form in (("m", "own"), ("thinker", "general")):
        metadata = served.get(f"/v2/models/{name}").json()
        assert metadata["parameters"]["tool_format"] == form


def test_the_marks_of_a_call_stay_text_in_a_message(served):
    messages = [{"role": "user", "content": "<tool_call></tool_call>"}]
    body = {"model": "m", "messages": messages, "return_token_strs": True}
    found = served.post("/tokenize", json=body).json()
    assert "<tool_call>" not in found["token_strs"] and found["count"] == len(
        found["tokens"]
    )
    assert "<tool_call></tool_call>" in prompt_of(served, messages=messages)


def test_both_apis_parse_into_a_class(client):
    chat = client.chat.completions.parse(
        model="m", messages=USER, response_format=Place, n=2
    )
    assert [type(choice.message.parsed) for choice in chat.choices] == [Place, Place]
    parsed = client.responses.parse(model="m", input="hi", text_format=Place)
    assert parsed.output_parsed.city in ("Oslo", "Lima")


def test_a_response_is_the_same_streamed_and_can_be_sent_back(client, served):
    asking = {"model": "m", "instructions": "Be brief.", "tools": FLAT_TOOLS}
    whole = client.responses.create(input="Is it cold?", include=[], **asking)
    with client.responses.stream(input=USER, **asking) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
    assert "".join(deltas) == whole.output_text == streamed.output_text == "X.Y"
    for reply in (whole, streamed):
        call, _, reasoning = sorted(reply.output, key=lambda item: item.type)
        assert (reply.status, reasoning.content[0].text) == ("completed", "Which city?")
        assert (call.name, call.arguments) == tuple(CALL.values())
    assert streamed.usage.input_tokens_details.cached_tokens > 100
    assert served.metric("openvino_tokens_total", kind="cached") > 100
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    items = [*USER, *(item.model_dump() for item in whole.output), result]
    cut = client.responses.create(input=items, max_output_tokens=2, **asking)
    assert cut.incomplete_details.reason == "max_output_tokens"
    answer = {
        "role": "assistant",
        "content": "X.Y",
        "tool_calls": [{"id": "a", "function": CALL}],
    }
    messages = [{"role": "system", "content": "Be brief."}, *USER, answer]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "3"})
    same = served.post(
        "/tokenize", json={"model": "m", "messages": messages, "tools": TOOLS}
    ).json()
    assert cut.usage.input_tokens == same["count"]


def test_a_streamed_response_has_the_log_probabilities_of_a_whole_one(client):
    asking = {"model": "m", "input": "hi", "tools": FLAT_TOOLS, "top_logprobs": 1}
    *_, last = client.responses.create(stream=True, **asking)
    for reply in (client.responses.create(**asking), last.response):
        (message,) = (item for item in reply.output if item.type == "message")
        assert len(message.content[0].logprobs) == reply.usage.output_tokens


def test_log_probabilities_have_openai_s_shapes(client):
    scoring = {"model": "m", "echo": True, "logprobs": 1, "max_tokens": 1}
    first, _ = client.completions.create(prompt=[[104, 105], [97]], **scoring).choices
    found = first.logprobs
    assert "".join(found.tokens) == first.text and found.text_offset == [0, 1, 2]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.top_logprobs[1]["i"] == found.token_logprobs[1] < 0
    asking = {"model": "m", "messages": USER, "logprobs": True, "top_logprobs": 2}
    entries = client.chat.completions.create(**asking).choices[0].logprobs.content
    chunks = client.chat.completions.create(stream=True, **asking)
    streamed = [e for chunk in chunks for e in chunk.choices[0].logprobs.content]
    assert [e.token for e in entries] == [e.token for e in streamed]
    assert entries[0].bytes == list(b"<think>") and len(entries[0].top_logprobs) == 2


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        ("responses", {"previous_response_id": "a"}, "previous_response_id"),
        ("responses", {"conversation": "a"}, "conversation"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "'input[0].message.content[0]': this server does not support pictures",
        ),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "'messages[0].content[0]': this server does not support pictures",
        ),
        ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("chat/completions", {"tools": []}, "tool_choice"),
        ("chat/completions", {"tools": TOOLS * 2}, "only once"),
        (
            "chat/completions",
            {"messages": [{"role": "tool", "content": "a"}]},
            "tool_call_id",
        ),
        ("chat/completions", {"logit_bias": {"999": 1}}, "logit_bias"),
        (
            "chat/completions",
            {"response_format": {"type": "json_schema"}},
            "json_schema",
        ),
    ],
)
def test_what_we_lack_is_refused_by_name(served, path, change, named):
    reply = served.post(
        f"/v1/{path}", json=(RESPONSE if path == "responses" else CHAT) | change
    )
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"), [("chat/completions", CHAT), ("responses", RESPONSE)]
)
def test_no_body_is_a_fault_of_ours(served, path, body):
    assert served.post(f"/v1/{path}", json=body).ok

    @settings(max_examples=100)
    @given(with_one_value_changed(body))
    def check(changed):
        reply = served.post(f"/v1/{path}", data=json.dumps(changed))
        assert reply.status_code in (200, 400, 404), reply.text

    check()


def test_openapi_describes_each_route_with_its_real_body(served):
    document = served.get("/openapi.json").json()

    def accepts(path, body):
        content = document["paths"][path]["post"]["requestBody"]["content"]
        schema = next(iter(content.values()))["schema"] | {
            "components": document["components"]
        }
        return jsonschema.Draft202012Validator(schema).is_valid(body)

    assert not any(accepts(path, {"model": 1}) for path in CODECS)
    assert accepts("/v1/responses", RESPONSE) and accepts("/v1/chat/completions", CHAT)
    assert accepts("/v1/completions", {"prompt": "a", "stop": "b", "max_tokens": 3})
    assert not accepts("/v1/completions", {"prompt": "a", "temperature": -1})
    assert accepts("/v2/models/{model_name}/generate", {"text_input": "a"})
    assert not accepts("/v2/models/{model_name}/infer:raw", {"text_input": "a"})


def test_each_reply_and_event_fits_the_clients_type(served):
    types = openai.types
    events = pydantic.TypeAdapter(types.responses.ResponseStreamEvent)
    chat = {
        "model": "m",
        "messages": USER,
        "tools": TOOLS,
        "logprobs": True,
        "top_logprobs": 1,
    }
    response = {"model": "m", "input": USER, "tools": FLAT_TOOLS, "top_logprobs": 1}
    for path, body, whole, part in [
        (
            "chat/completions",
            chat,
            types.chat.ChatCompletion,
            types.chat.ChatCompletionChunk,
        ),
        ("responses", response, types.responses.Response, None),
    ]:
        whole.model_validate(served.post(f"/v1/{path}", json=body).json())
        stream = served.post(f"/v1/{path}", json=body | {"stream": True})
        for line in stream.content.splitlines():
            if line.startswith(b"data: {"):
                validate = part.model_validate if part else events.validate_python
                validate(json.loads(line[6:]))
    completion = served.post(
        "/v1/completions", json={"model": "m", "prompt": "a", "logprobs": 1}
    )
    types.Completion.model_validate(completion.json())


def test_lists_and_names_have_limits(served):
    for body, words in [
        ({"messages": USER * 2049}, "at most 2048 items"),
        ({"messages": USER, "user": "a" * 1025}, "'user'"),
        ({"messages": USER, "no_repeat_ngram_size": 101}, "'no_repeat_ngram_size'"),
        ({"messages": USER, "cache_salt": "a" * 1025}, "'cache_salt'"),
        (
            {"messages": USER, "chat_template_kwargs": {"a": "<" * 10**6}},
            "kwargs have over",
        ),
    ]:
        reply = served.post("/v1/chat/completions", json=body | {"model": "m"})
        assert reply.status_code == 400 and words in reply.text


def test_an_echo_has_limits(served):
    body = {"prompt": ["a" * 1000] * 8, "n": 8, "echo": True, "logprobs": 20}
    reply = served.post("/v1/completions", json=body | {"model": "m", "max_tokens": 1})
    assert reply.status_code == 400 and "log-probabilities" in reply.text
