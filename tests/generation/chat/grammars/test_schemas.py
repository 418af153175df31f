"""Schemas that llguidance gets wrong, and schemas that would crash or stall it."""

import asyncio
import contextlib
import datetime
import json

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.messages import CPU
from tests.support import generators, schemas, tools
from tests.support.hub import texts
from tests.support.schemas import with_schema
from tests.support.server import eventually
from tests.support.strategies import json_values


@pytest.fixture
async def model(load_here, tmp_path):
    return await load_here(None, tools.save(tmp_path / "m"), providers=[CPU])


async def favouring(model, schema, characters):
    """The answer of a model that likes these characters, the first the most."""
    biases = {ord(c): 100 - 20 * rank for rank, c in enumerate(characters)}
    parameters = with_schema(schema) | {"logit_bias": biases | {generators.END: 100}}
    result = await model.result(
        {"text_input": texts("a")}, temperature=30, seed=0, n=64, **parameters
    )
    pairs = zip(
        result.outputs["text_output"],
        [delta.finish_reason for delta in result.reply.all_deltas()],
        strict=True,
    )
    values = [json.loads(text) for text, reason in pairs if reason == "stop"]
    assert values
    return values


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (-0.5, 0), (2, 2.5)])
async def test_a_number_keeps_out_of_its_exclusive_bounds(model, low, high):
    schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    assert all(low < value < high for value in await favouring(model, schema, "1"))


async def test_a_date_exists(model):
    schema = {"type": "string", "format": "date", "pattern": "^202.-02-2"}
    values = await favouring(model, schema, "9")
    days = {datetime.date.fromisoformat(value).day for value in values}
    assert {28, 29} <= days


async def test_a_text_that_the_grammar_wrongly_allows_is_not_returned(model):
    for schema, keyword in [
        ({"enum": [1234567890123456789]}, "enum"),
        ({"const": {"id": [-(2**60) - 1]}}, "const"),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}, "minimum"),
    ]:
        with pytest.raises(InvalidRequest, match=f"`{keyword}`"):
            await model.generate("a", **with_schema(schema))


async def test_the_validator_reads_a_schema_as_the_grammar_does(model):
    schema = {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": "array",
        "items": [
            {"type": "number", "multipleOf": 0.1, "minimum": 0.25, "maximum": 0.45},
            {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 1},
            {"type": "string", "pattern": r"^\p{Lu}$", "enum": ["E"]},
        ],
        "additionalItems": False,
        "minItems": 3,
    }
    answer = await model.generate("a", **with_schema(schema))
    assert json.loads(answer) == [0.3, 1, "E"]


async def test_no_schema_ends_or_stalls_another_answer(model):
    fair = with_schema(tools.COUNT)
    wanted = await model.generate("a", **fair)

    async def refused(schema):
        with pytest.raises(InvalidRequest, match="schema"):
            await model.generate("a", max_tokens=2000, **with_schema(schema))

    harmful = asyncio.gather(*map(refused, schemas.HARMFUL.values()))
    while not harmful.done():
        assert await model.generate("a", **fair) == wanted
        assert await model.generate("b", max_tokens=9) == generators.expected("b", 9)
    await harmful


async def test_a_grammar_has_a_process_only_while_its_request_lasts(model):
    def workers():
        found = []
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "grammars.worker" in " ".join(child.cmdline()):
                    found.append(child)
        return set(found) - before

    before = set()
    before = workers()
    endless = with_schema({"type": "string", "minLength": 10**6})
    async with contextlib.aclosing(model.stream("a", **endless)) as parts:
        await anext(parts)
        assert len(workers()) == 2
    eventually(lambda: len(workers()) == 1)
    (first,) = workers()
    first.kill()
    # Its socket is closed once its last thread has ended.
    eventually(lambda: first.status() == "zombie" and first.num_threads() == 1)
    assert await model.generate("a", **with_schema({"const": 7})) == "7"


KEYWORDS = "items additionalItems properties allOf enum format minimum exclusiveMinimum"


@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), json_values, max_size=4))
def test_any_schema_is_prepared_or_refused(schema):
    from mlserver_onnx_openvino.generation.chat.grammars.schemas import prepare

    with contextlib.suppress(InvalidRequest):
        prepare({None: schema})
        assert not isinstance(schema.get("items"), list)
        assert not isinstance(schema.get("exclusiveMinimum"), bool)
