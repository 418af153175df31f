import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.generation.chat.output_parser import OutputParser, Thinking
from mlserver_onnx_openvino.generation.chat.tool_formats import FORMATS
from mlserver_onnx_openvino.generation.outputs import CompletionDelta

HERMES, MISTRAL, LLAMA = FORMATS
ARGUMENTS = {"q": 'a "}" </tool_call> é'}
CALL = json.dumps({"name": "f", "arguments": ARGUMENTS}, ensure_ascii=False)
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
BARE = json.dumps({"name": "f", "parameters": ARGUMENTS})
OTHER = TAGGED.replace('"f"', '"g"')


def parse(pieces, form, thinking=Thinking.MAY_START, parallel=True):
    parser, found = OutputParser(thinking, form, {"f"}, parallel), CompletionDelta()
    content = "".join(parser.feed(piece, False, found) for piece in pieces)
    content += parser.feed("", True, found)
    assert [call.number for call in found.calls] == list(range(len(found.calls)))
    return found.reasoning, content, [json.loads(c.arguments) for c in found.calls]


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content", "calls"),
    [
        (HERMES, f"Sure. {TAGGED}\n{TAGGED}\n", "", "Sure. ", 2),
        (HERMES, f"<think>\na < b\n</think>\n\n{TAGGED} Done", "a < b", "Done", 1),
        (HERMES, f"<think>{TAGGED}</think>No", TAGGED, "No", 0),
        (HERMES, TAGGED * 20, "", "", 20),
        (HERMES, TAGGED[:30], "", TAGGED[:30], 0),
        (HERMES, OTHER, "", OTHER, 0),
        (HERMES, " <thin <tool", "", " <thin <tool", 0),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", "", 2),
        (LLAMA, f" {BARE}", "", "", 1),
        (LLAMA, f"Say {BARE}", "", f"Say {BARE}", 0),
        (LLAMA, '{"name": "Ada"}', "", '{"name": "Ada"}', 0),
        (None, "<think>cut sho", "cut sho", "", 0),
        (None, f"A <think>b</think> {TAGGED}", "", f"A <think>b</think> {TAGGED}", 0),
    ],
)
def test_an_answer_is_divided(form, text, reasoning, content, calls):
    for pieces in ([text], text):
        assert parse(pieces, form) == (reasoning, content, [ARGUMENTS] * calls)


def test_a_prompt_may_have_opened_the_reasoning():
    assert parse("a</think>b", None, Thinking.HAS_STARTED) == ("a", "b", [])


def test_calls_past_the_limit_are_not_made():
    assert parse(f"[TOOL_CALLS][{CALL}, {CALL}]", MISTRAL, parallel=False)[2] == [
        ARGUMENTS
    ]


_PARTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
_PARTS += [CALL, BARE, f"[{CALL}]", " ", "\n", "x", "<", "{"]


@given(st.lists(st.sampled_from(_PARTS), max_size=8), st.sampled_from([*FORMATS, None]))
def test_the_result_does_not_depend_on_where_tokens_end(parts, form):
    text = "".join(parts)
    assert parse(text, form) == parse(parts, form) == parse([text], form)
