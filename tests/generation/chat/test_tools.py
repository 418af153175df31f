"""Schemas and tool calls in each format, through a generator's whole backend."""

import asyncio
import json
import re
import threading

import jsonschema
import pytest

from mlserver_onnx_openvino.config.files import TOOL_TEMPLATE
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.core.messages import CPU, InferRequest
from mlserver_onnx_openvino.generation.chat.grammars.client import GrammarCompiler
from mlserver_onnx_openvino.generation.chat.requests import ChatRequest, Tool
from tests.support import generators, hub, tools
from tests.support.hub import texts
from tests.support.schemas import with_schema
from tests.support.tools import CITY, COUNT

TOOLS = [Tool("weather", "The weather", CITY), Tool("count", None, COUNT)]
USER = [{"role": "user", "content": "hi"}]
RICH = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "maxLength": 6},
        "day": {"type": "string", "format": "date"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
        "either": {"anyOf": [{"type": "null"}, COUNT]},
    },
    "required": ["word", "day", "flags", "either"],
    "additionalProperties": False,
}


async def chat(model, parameters=None, messages=USER, start="a", **fields):
    body = ChatRequest(messages, {"start": start}, **fields)
    request = InferRequest(
        "id", {}, {"max_tokens": 999, **(parameters or {})}, False, 1e9, body=body
    )
    return await model.infer(request)


@pytest.fixture
def open_model(load_here, tmp_path):
    return lambda name: load_here(
        None, tools.save(tmp_path / name, name), providers=[CPU]
    )


@pytest.mark.parametrize("name", ["hermes", "mistral", "llama", "xml"])
async def test_calls_that_are_asked_for_fit_their_tool_s_schema(open_model, name):
    model, sampled = await open_model(name), {"n": 12, "temperature": 50, "seed": 1}
    seen, counts = set(), set()
    for fields in ({}, {"parallel_calls": False}, {"named_tool": "count"}):
        result = await chat(model, sampled, tools=TOOLS, must_call=True, **fields)
        assert {delta.finish_reason for delta in result.reply.all_deltas()} == {
            "tool_calls"
        }
        assert set(result.outputs["text_output"]) == {b""}
        for details in result.reply.deltas.values():
            counts.add(len(details.calls))
            assert len(details.calls) == 1 or not fields
            for call in details.calls:
                seen.add(call.name)
                assert call.name == fields.get("named_tool", call.name)
                schema = CITY if call.name == "weather" else COUNT
                jsonschema.validate(json.loads(call.arguments), schema)
    assert seen == {"weather", "count"} and (max(counts) > 1) == (name != "llama")


async def test_any_number_of_calls_comes_back(open_model):
    model = await open_model("hermes")
    endless = {"logit_bias": {generators.END: -100}, "max_tokens": 1500}
    offered = [Tool("f", None, {"additionalProperties": False})]
    result = await chat(model, endless, tools=offered, must_call=True)
    assert len(result.reply.deltas[0].calls) > 20


async def test_a_strict_tool_holds_a_call_that_the_model_chose(open_model):
    model = await open_model("hermes")
    for is_strict, city in ((False, "Oslo"), (True, "Lima")):
        only = CITY | {"$defs": {"City": {"const": "Lima"}}}
        offered = [Tool("weather", None, only, is_strict)]
        result = await chat(model, start="!", tools=offered, parallel_calls=False)
        (call,) = result.reply.deltas[0].calls
        assert json.loads(call.arguments) == {"city": city}
    free = await chat(model, {"max_tokens": 5}, tools=offered)
    assert free.outputs["text_output"][0].isalpha() and not free.reply.deltas[0].calls


async def test_tools_are_never_dropped(load_here, tmp_path):
    template = {"chat_template": "{{ messages[0].content }}"}
    folder = hub.write(tools.save(tmp_path / "m"), tokenizer_config=template)
    model = await load_here(None, folder, providers=[CPU])
    result = {"role": "tool", "content": "3", "tool_call_id": "a"}
    for fields in ({"tools": TOOLS}, {"messages": [*USER, result]}):
        with pytest.raises(InvalidRequest, match=r"cannot use tools: .*leaves out"):
            await chat(model, **fields)


async def test_a_tool_that_is_not_strict_is_held_as_far_as_it_can_be(open_model):
    model = await open_model("hermes")
    word = {"type": "string", "pattern": "^(?=a)", "maxLength": 3}
    schema = COUNT | {
        "properties": COUNT["properties"] | {"word": word},
        "propertyNames": {"maxLength": 4},
    }
    offered = [Tool("odd", None, schema), Tool("weather", None, CITY, is_strict=True)]
    chosen = await chat(model, start="!", tools=offered, parallel_calls=False)
    assert chosen.reply.deltas[0].calls[0].name == "weather"
    forced = await chat(model, tools=offered, must_call=True, named_tool="odd")
    assert 3 <= json.loads(forced.reply.deltas[0].calls[0].arguments)["n"] <= 99
    strict = [Tool("odd", None, COUNT | {"properties": {"n": word}}, is_strict=True)]
    with pytest.raises(
        InvalidRequest, match=r"tool 'odd' .*`pattern` at #/properties/n: look-around"
    ):
        await chat(model, tools=strict)


@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        ({"regex": "[0-9]{3}/x"}, "[0-9]{3}/x"),
        ({"choice": ["yes", 'n"o']}, 'yes|n"o'),
        ({"grammar": 'root ::= "a" digit\ndigit ::= [1-3]'}, "a[1-3]"),
        ({"grammar": 'start: "b" /[4-6]/'}, "b[4-6]"),
        ({"json": json.dumps(COUNT)}, r'{"n": \d+}'),
    ],
)
async def test_an_answer_keeps_to_vllm_s_structured_outputs(open_model, rule, pattern):
    model = await open_model("hermes")
    sampled = {"structured_outputs": rule, "n": 6, "temperature": 50, "seed": 1}
    for text in (await chat(model, sampled)).outputs["text_output"]:
        assert re.fullmatch(pattern, text.decode())
    for broken, cause in (("regex", "unclosed group"), ("grammar", "the grammar")):
        with pytest.raises(InvalidRequest, match=cause):
            await model.generate("a", structured_outputs={broken: "("})


async def test_a_template_that_is_named_for_tools_gets_them(load_here, tmp_path):
    named = {"default": generators.TEMPLATE, "tool_use": tools.TEMPLATES["hermes"]}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    folder = hub.write(
        tools.save(tmp_path / "m"), tokenizer_config={"chat_template": listed}
    )
    model = await load_here(None, folder, providers=[CPU])
    assert (await chat(model, start="!", tools=TOOLS)).reply.deltas[0].calls


async def test_every_text_that_stops_fits_its_schema_in_a_crowd(open_model):
    model = await open_model("hermes")
    rules = with_schema(RICH) | {"max_tokens": 300}
    forms = [{"n": 8, "temperature": 40, "seed": 0}, {}, {"num_beams": 3}]
    asked = (model.result({"text_input": texts("a", "b")}, **rules, **f) for f in forms)
    plain, *results = await asyncio.gather(model.generate("c", max_tokens=50), *asked)
    assert plain == generators.expected("c", 50)
    for result in results:
        assert {delta.finish_reason for delta in result.reply.all_deltas()} == {"stop"}
        for text in result.outputs["text_output"]:
            jsonschema.validate(json.loads(text), RICH)


async def test_a_model_may_reason_before_its_json(open_model):
    result = await chat(await open_model("hermes"), with_schema(COUNT), start="!")
    assert result.reply.deltas[0].reasoning == "Which city?"
    jsonschema.validate(json.loads(result.outputs["text_output"][0]), COUNT)


async def test_what_cannot_be_enforced_is_refused_by_name(open_model):
    model, lenient = await open_model("hermes"), {"x-guidance": {"lenient": True}}
    refused = {
        "uniqueItems": with_schema({"type": "array", "uniqueItems": True} | lenient),
        r"\bnot\b": with_schema({"not": {"type": "string"}}),
        "oneOf may overlap": with_schema({"oneOf": [{"type": "integer"}, {}]}),
        "no text fits": with_schema({"$ref": "#"}),
        "colour": with_schema({"type": "string", "format": "colour"}),
        "example.invalid": with_schema({"$ref": "https://example.invalid/a.json"}),
        "over 262144 characters": with_schema({"enum": list(range(50_000))}),
        "leave out `stop`": with_schema(COUNT) | {"stop": "}"},
        "`stop_token_ids`": with_schema(COUNT) | {"stop_token_ids": [ord("}")]},
        "rule out every token": with_schema(COUNT) | {"min_tokens": 99},
    }
    for cause, parameters in refused.items():
        with pytest.raises(InvalidRequest, match=cause):
            await model.generate("a", **parameters)


async def test_a_slow_schema_holds_up_no_plain_request(open_model, monkeypatch):
    model, may_go_on = await open_model("hermes"), threading.Event()
    original, has_begun = GrammarCompiler.compile, threading.Event()

    def compile_slowly(compiler, grammar):
        has_begun.set()
        assert may_go_on.wait(60)
        return original(compiler, grammar)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    slow = asyncio.gather(
        *(model.generate("a", **with_schema(COUNT)) for _ in range(4))
    )
    assert await asyncio.to_thread(has_begun.wait, 60)
    assert await model.generate("a", max_tokens=3) == generators.expected("a", 3)
    may_go_on.set()
    assert len(set(await slow)) == 1


async def test_a_template_for_tools_may_not_be_a_link_out_of_the_folder(
    load_here, tmp_path
):
    (tmp_path / "secret").write_text(tools.TEMPLATES["hermes"])
    (link := tools.save(tmp_path / "m") / TOOL_TEMPLATE).parent.mkdir()
    link.symlink_to(tmp_path / "secret")
    with pytest.raises(LoadError, match="leads outside"):
        await load_here(None, tmp_path / "m")
