import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.generation.chat.output_parser import (
    CallRules,
    OutputParser,
    Thinking,
)
from mlserver_onnx_openvino.generation.chat.tools.formats import (
    HERMES,
    JsonArguments,
    JsonCall,
    Keywords,
    Tags,
    ToolFormat,
)
from mlserver_onnx_openvino.generation.outputs import CompletionDelta

MISTRAL = ToolFormat(JsonCall(), "[TOOL_CALLS][", ", ", "]")
LLAMA = ToolFormat(JsonCall("name", "parameters"), "", None, "")
NAMED = ToolFormat(JsonArguments(), "[CALL]", "[CALL]", "", "[ARGS]")
PYTHON = ToolFormat(Keywords(), "<|call|>[", ", ", "]")
XML = ToolFormat(Tags("<p=", ">\n", ">\n", "\n</p>"), "<f=", "</f><f=", "</f>", ">")
FORMATS = [HERMES, MISTRAL, LLAMA, NAMED, PYTHON, XML]
ARGUMENTS = {"q": 'a "}" </tool_call> é'}
CALL = json.dumps({"name": "f", "arguments": ARGUMENTS}, ensure_ascii=False)
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
BARE = json.dumps({"name": "f", "parameters": ARGUMENTS})
OTHER = TAGGED.replace('"f"', '"g"')
SCHEMA = {
    "properties": {
        "q": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/Code"},
    },
    "$defs": {"Code": {"enum": ["7", "true"]}},
}


def answer_of(pieces, form, thinking=Thinking.MAY_START, **rules):
    parser = OutputParser(thinking, form and CallRules(form, {"f": SCHEMA}, **rules))
    found = CompletionDelta()
    found.text = "".join(parser.feed(piece, False, found) for piece in pieces)
    found.text += parser.feed("", True, found)
    assert [call.number for call in found.calls] == list(range(len(found.calls)))
    return found


def parse(*arguments, **rules):
    found = answer_of(*arguments, **rules)
    calls = [json.loads(c.arguments) if c.is_complete else None for c in found.calls]
    return found.reasoning, found.text, calls


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content", "calls"),
    [
        (HERMES, f"Sure. {TAGGED}\n{TAGGED}\n", "", "Sure. ", 2),
        (HERMES, f"<think>\na < b\n</think>\n\n{TAGGED} Done", "a < b", "Done", 1),
        (HERMES, f"<think>{TAGGED}</think>No", TAGGED, "No", 0),
        (HERMES, TAGGED * 20, "", "", 20),
        (HERMES, TAGGED[:45], "", TAGGED[:45], 0),
        (HERMES, OTHER, "", OTHER, 0),
        (HERMES, " <thin <tool", "", " <thin <tool", 0),
        (HERMES, f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", "", 2),
        (HERMES, TAGGED.replace("}}", "}"), "", "", 1),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", "", 2),
        (LLAMA, f" {BARE}", "", "", 1),
        (LLAMA, f"{BARE}; {BARE}\n{BARE}", "", "", 3),
        (LLAMA, f"Say {BARE}", "", f"Say {BARE}", 0),
        (LLAMA, '{"name": "Ada"}', "", '{"name": "Ada"}', 0),
        (LLAMA, '{"name": "f", "age": 3}', "", '{"name": "f", "age": 3}', 0),
        (NAMED, "[CALL]fog[ARGS]{}", "", "[CALL]fog[ARGS]{}", 0),
        (XML, "<f=f><p=q>\ncut", "", "<f=f><p=q>\ncut", 0),
        (None, "<think>cut sho", "cut sho", "", 0),
        (None, f"A <think>b</think> {TAGGED}", "", f"A <think>b</think> {TAGGED}", 0),
    ],
)
def test_an_answer_is_divided(form, text, reasoning, content, calls):
    for pieces in ([text], text):
        assert parse(pieces, form) == (reasoning, content, [ARGUMENTS] * calls)


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        (LLAMA, '{"name": "f"}', "{}"),
        (LLAMA, '{"name": "f", "parameters": {"q": "a\tb"}}', '{"q": "a\\tb"}'),
        (LLAMA, '{"name": "f", "parameters": {"q": "東京"}}', '{"q": "東京"}'),
        (LLAMA, '{"arguments": {"n": 1}, "type": "function", "name": "f"}', '{"n": 1}'),
        (LLAMA, '{"name": "f", "arguments": "{\\"n\\": 1}"}', '{"n": 1}'),
        (
            PYTHON,
            "<|call|>[f(q='it\\'s \"', n=(None,))]",
            '{"q": "it\'s \\"", "n": [null]}',
        ),
        (XML, "<f=f><p=q>\n 7\n\n</p><p=n>\n7\n</p></f>", '{"q": " 7\\n", "n": 7}'),
        (XML, "<f=f><p=maybe>\n7\n</p></f>", '{"maybe": "7"}'),
        (XML, "<f=f><p=maybe>\nNone\n</p></f>", '{"maybe": null}'),
        (XML, "<f=f><p=code>\ntrue\n</p></f>", '{"code": "true"}'),
    ],
)
def test_arguments_become_json(form, text, arguments):
    found = answer_of(text, form)
    assert ([call.arguments for call in found.calls], found.text) == ([arguments], "")


@pytest.mark.parametrize("form", FORMATS)
def test_arguments_are_streamed_before_their_call_ends(form):
    text = form.write([("f", {"q": "the first words and the last"})])
    parser = OutputParser(Thinking.NEVER, CallRules(form, {"f": SCHEMA}, True, True))
    found = CompletionDelta()
    assert not parser.feed(text.partition(" and")[0], False, found)
    assert [call[2:] for call in found.calls] == [
        ("f", '{"q": "the first words', False)
    ]


def test_a_streamed_call_that_breaks_off_is_not_repeated_as_text():
    assert parse(TAGGED[:45], HERMES, is_streamed=True) == ("", "", [None])


def test_a_prompt_may_have_opened_the_reasoning():
    assert parse("a</think>b", None, Thinking.HAS_STARTED) == ("a", "b", [])


def test_calls_past_the_limit_are_not_made():
    text = f"[TOOL_CALLS][{CALL}, {CALL}]"
    assert parse(text, MISTRAL, parallel_calls=False) == ("", "", [ARGUMENTS])


_TEXT = st.text().filter(lambda text: "</p>" not in text)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | _TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3)
    ),
    max_leaves=6,
)


@given(_TEXT, _VALUES, st.sampled_from(FORMATS), st.booleans())
def test_any_arguments_come_back_as_they_were_written(text, value, form, is_streamed):
    arguments = {"q": text, "other": [value]}
    written = form.write([("f", arguments)] * 2)
    assert parse(written, form, is_streamed=is_streamed) == ("", "", [arguments] * 2)


_PARTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[CALL]",
]
_PARTS += ["f", "[ARGS]", "<|call|>[", "f(q=", ")", "<f=f>", "<p=q>", "<p=n>", "</p>"]
_PARTS += [
    "</f>",
    CALL,
    BARE,
    f"[{CALL}]",
    " ",
    "\n",
    "x",
    "<",
    "{",
    "}",
    '"',
    "\\",
    "1",
]


@given(
    st.lists(st.sampled_from(_PARTS), max_size=10),
    st.sampled_from([*FORMATS, None]),
    st.booleans(),
)
def test_the_result_does_not_depend_on_where_tokens_end(parts, form, is_streamed):
    text = "".join(parts)
    results = [parse(p, form, is_streamed=is_streamed) for p in (text, parts, [text])]
    assert results[0] == results[1] == results[2]
