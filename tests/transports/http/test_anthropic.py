"""Anthropic's own client, on a server that has an API key."""

import json

import anthropic
import pytest
from hypothesis import given, settings

from tests.support import tools
from tests.support.server import Server
from tests.support.strategies import with_one_value_changed
from tests.support.tools import CITY, COUNT

KEY = "a-key-of-enough-length"
TOOL = {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
USER = [{"role": "user", "content": "Is it cold?"}]
ASKING = {"model": "m", "max_tokens": 99, "messages": USER}
CALL = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "3 degrees"}
BODY = {
    "model": "m",
    "max_tokens": 2,
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        *USER,
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, CALL]},
        {"role": "user", "content": [RESULT, {"type": "text", "text": "So?"}]},
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "metadata": {"user_id": "ada"},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("anthropic")
    tools.save(root / "m")
    with Server(root, openvino_api_key=KEY) as server:
        server.wait().http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture
def client(served):
    with anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0) as made:
        yield made


def test_a_message_is_the_same_streamed_and_can_be_sent_back(client):
    whole = client.messages.create(tools=[TOOL], **ASKING)
    anthropic.types.Message.model_validate(whole.to_dict(), strict=True)
    with client.messages.stream(tools=[TOOL], **ASKING) as stream:
        pieces = [e.partial_json for e in stream if e.type == "input_json"]
        streamed = stream.get_final_message()
    assert pieces == ['{"city": ', '"Oslo"}']
    for message in (whole, streamed):
        text, thinking, call = sorted(message.content, key=lambda block: block.type)
        assert (text.text, thinking.thinking) == ("X.Y", "Which city?")
        assert (call.name, call.input) == ("weather", {"city": "Oslo"})
        assert message.stop_reason == "tool_use"
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    messages = [
        *USER,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": [RESULT | {"tool_use_id": call.id}]},
    ]
    cut = client.messages.create(model="m", max_tokens=1, messages=messages)
    counted = client.messages.count_tokens(model="m", messages=messages)
    assert cut.stop_reason == "max_tokens"
    usage = cut.usage
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_the_prompt_is_that_of_the_same_chat_from_openai_s_client(served):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": "a", "function": function}]
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *USER,
            {"role": "assistant", "content": "Wait.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "3 degrees"},
            {"role": "user", "content": "So?"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "weather", "parameters": CITY}}
        ],
    }
    body = {key: BODY[key] for key in ("system", "messages", "tools")}
    counted = served.post("/v1/messages/count_tokens", json=body).json()
    assert (
        counted["input_tokens"] == served.post("/tokenize", json=chat).json()["count"]
    )


def test_a_stop_sequence_is_named(client):
    asking = ASKING | {"stop_sequences": ["never", "."]}
    with client.messages.stream(**asking) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(**asking), streamed):
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")
        assert message.content[-1].text.endswith("X")
    assert client.messages.create(**ASKING).stop_reason == "end_turn"


def test_a_tool_or_a_format_can_be_demanded(client):
    offered = [TOOL, {"name": "count", "input_schema": COUNT}]
    choice = {"type": "tool", "name": "count"}
    call = client.messages.create(tools=offered, tool_choice=choice, **ASKING).content[
        -1
    ]
    assert call.name == "count" and 3 <= call.input["n"] <= 99
    config = {"format": {"type": "json_schema", "schema": COUNT}}
    text = client.messages.create(output_config=config, **ASKING).content[-1].text
    assert 3 <= json.loads(text)["n"] <= 99


def test_a_user_id_keeps_cached_prefixes_apart(client):
    def cached(user):
        message = client.messages.create(
            tools=[TOOL], metadata={"user_id": user}, **ASKING
        )
        return message.usage.cache_read_input_tokens

    assert cached("bob") == 0 and cached("bob") > 100 and cached("eve") == 0


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "is not served"),
        ({"api_key": "no"}, "authentication_error", "is wrong"),
        ({"extra_body": {"mcp_servers": [{}]}}, "invalid_request_error", "mcp_servers"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "invalid_request_error",
            "web_search_20250305",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "invalid_request_error",
            "content[0]': this server does not support pictures",
        ),
    ],
)
def test_errors_have_anthropic_s_shape(client, changes, kind, words):
    asking = ASKING | changes
    client = client.with_options(api_key=asking.pop("api_key", KEY))
    with pytest.raises(anthropic.APIStatusError) as caught:
        client.messages.create(**asking)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert words in body["error"]["message"]


def test_no_body_is_a_fault_of_ours(served):
    assert served.post("/v1/messages", json=BODY).ok

    @settings(max_examples=100)
    @given(with_one_value_changed(BODY))
    def check(changed):
        reply = served.post("/v1/messages", data=json.dumps(changed))
        assert reply.status_code in (200, 400, 404), reply.text

    check()


def test_without_the_key_a_browser_gets_the_page_but_no_model_s_name(served):
    def status(path):
        return served.get(path, headers={"x-api-key": None}).status_code

    assert {status(path) for path in ("/", "/docs", "/docs/start.js", "/health")} == {
        200
    }
    assert {status(path) for path in ("/openapi.json", "/info", "/v1/models")} == {401}
    assert served.get("/openapi.json").json()["security"] == [{"key": []}]
