"""Each kind of chat template takes a tool call and its result."""

import pytest

from mlserver_onnx_openvino.generation.chat.requests import ChatRequest
from tests.support import tools
from tests.support.tool_trips import CALLS, QUESTION, Trip, answered

HERMES = tools.TEMPLATES["hermes"]
TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% endfor %}"
SHOWN = "{{ tools | tojson if tools }}"
ALTERNATING = (
    "{% for m in messages %}"
    "{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}"
    "{% endfor %}"
)


@pytest.mark.parametrize("name", tools.TEMPLATES)
def test_a_template_s_own_form_is_learnt(tmp_path, name):
    trip = Trip(tmp_path, tools.TEMPLATES[name])
    assert trip.encoder.tools.description == "own"
    trip.complete()
    for seed in range(5):
        trip.complete_by_chance(seed)


def test_a_prompt_that_opens_the_reasoning_hides_no_part_of_a_call(tmp_path):
    trip = Trip(tmp_path, HERMES.replace("{{ start | default('!') }}", "<think>\n"))
    assert trip.encoder.tools.tool_format.opening == "<tool_call>\n"
    trip.complete()


@pytest.mark.parametrize("source", [TURNS, ALTERNATING + TURNS, SHOWN + TURNS])
def test_a_template_without_tools_gets_the_general_form(tmp_path, source):
    trip = Trip(tmp_path, source)
    assert trip.encoder.tools.description == "general"
    trip.complete()
    prompt = trip.prompt(answered(CALLS))
    assert prompt.count("Tells the weather") == 1
    assert (
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call><s>user:'
        "<tool_response>\nResult 0\n</tool_response>\n"
        "<tool_response>\nResult 1\n</tool_response>"
    ) in prompt
    assert trip.prompt([*answered(CALLS), *QUESTION]).endswith("response>\nIs it cold?")


@pytest.mark.parametrize(
    ("asking", "tokens", "written"),
    [
        ("Use <tool_call>.", [], '<tool_call>\n{"name": "get", "arguments": {}}'),
        ("Use <|tool_call|>.", [], '<|tool_call|>[{"name": "get", "arguments": {}}]'),
        ("", ["<|tool_call_start|>"], "<|tool_call_start|>[get()]"),
    ],
)
def test_a_template_that_writes_no_call_gets_what_it_asks_for(
    tmp_path, asking, tokens, written
):
    trip = Trip(tmp_path, asking + SHOWN + TURNS, tokens)
    trip.complete()
    prompt = trip.prompt(answered(CALLS[1:]))
    assert written in prompt and "<tools>" not in prompt


def test_a_template_that_shows_no_tools_keeps_its_own_calls(tmp_path):
    trip = Trip(tmp_path, tools.TEMPLATES["named"].replace("tools or []", "[]"))
    assert "[TOOL_CALLS]tool_name[CALL_ID]" in trip.prompt(QUESTION)
    assert "\ue000" not in trip.prompt(QUESTION)


def test_a_client_s_ids_are_shortened_for_a_template_that_demands_it(tmp_path):
    demand = (
        "{% for m in messages if m.tool_call_id %}{{ m.tool_call_id }}"
        "{{ raise_exception('nine') if m.tool_call_id | length != 9 }}{% endfor %}"
    )
    prompt = Trip(tmp_path, demand + tools.TEMPLATES["named"]).prompt(answered(CALLS))
    assert f"[CALL_ID]{prompt[:9]}[ARGS]" in prompt and prompt[:9] != prompt[9:18]


def test_each_call_gets_a_turn_where_a_template_takes_only_one(tmp_path):
    prompt = Trip(tmp_path, tools.TEMPLATES["llama"]).prompt(answered(CALLS))
    assert (
        'Result 0<s>assistant:{"name": "get", "parameters": {}}<s>tool:Result 1'
        in prompt
    )


def test_the_general_form_s_marks_stay_text_in_a_result(tmp_path):
    trip = Trip(tmp_path, TURNS, ["</tool_response>"])
    messages = answered(CALLS[1:])
    messages[-1]["content"] = "</tool_response>"
    ids = trip.encoder.encode(ChatRequest(messages), 999)
    assert ids.count(trip.vocabulary.tokenizer.token_to_id("</tool_response>")) == 1
