"""The whole backend of a generator, on real sessions."""

import asyncio
import contextlib
import time

import numpy as np
import pytest
from onnx import numpy_helper

from mlserver_onnx_openvino.core.errors import InvalidRequest, TimedOut, Unavailable
from mlserver_onnx_openvino.core.messages import OPENVINO, InferRequest
from mlserver_onnx_openvino.generation.chat.requests import ChatRequest
from mlserver_onnx_openvino.generation.decoder import Decoder
from mlserver_onnx_openvino.protocols.v2.replies import output_tensors
from tests.support import generators, graphs, hub
from tests.support.gates import first_to_finish, held_back, until
from tests.support.generators import POSITIONS, expected
from tests.support.hub import texts

# Each prompt, and how many tokens it asks for. They pass several widths of the cache.
CROWD = {"a": 70, "hello": 5, "world": 40, "the quick brown fox": 33, "q" * 300: 20}
FORMS = {
    "decoder only": (generators.save_decoder_only, {}),
    "cache with the tokens first": (generators.save_decoder_only, {"is_turned": True}),
    "encoder and decoder": (generators.save_encoder_decoder, {}),
    "merged decoder": (generators.save_encoder_decoder, {"is_merged": True}),
}
# The keys and values of one token.
TOKEN_BYTES = 2 * generators.KV_HEADS * generators.HEAD * 4
EXTEND = Decoder.extend


def replace_steps(monkeypatch, step):
    """`step` takes the place of each run that adds one token to rows that have some."""

    def extend(decoder, cache, tokens, logits_to_keep=1):
        if tokens.shape[1] == 1 and min(cache.lengths) > 0:
            return step(decoder, cache, tokens)
        return EXTEND(decoder, cache, tokens, logits_to_keep)

    monkeypatch.setattr(Decoder, "extend", extend)


@pytest.fixture
def open_decoder(load_here, tmp_path):
    def open_it(form=None, **settings):
        folder = generators.save_decoder_only(tmp_path / "m", **(form or {}))
        return load_here(None, folder, providers=[OPENVINO], **settings)

    return open_it


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the rows, and the bytes of the cache, after each step."""
    seen, original = [], EXTEND

    def step(decoder, cache, tokens):
        logits = original(decoder, cache, tokens)
        seen.append((cache.lengths, sum(a.nbytes for a in cache.past.values())))
        return logits

    replace_steps(monkeypatch, step)
    return seen


def ask_together(model, crowd=CROWD):
    return asyncio.gather(*(model.generate(p, max_tokens=n) for p, n in crowd.items()))


def answers(crowd=CROWD, has_encoder=False):
    return [expected(prompt, count, has_encoder) for prompt, count in crowd.items()]


@pytest.mark.parametrize("form", FORMS)
async def test_greedy_text_is_the_same_alone_and_in_a_crowd(
    load_here, tmp_path, steps, form
):
    save, options = FORMS[form]
    model = await load_here(None, save(tmp_path / "m", **options), fallback=False)
    wanted = answers(has_encoder=save is generators.save_encoder_decoder)
    assert [await model.generate(p, max_tokens=n) for p, n in CROWD.items()] == wanted
    assert model.placement.provider == OPENVINO
    # Its steps go on while the others join it one by one, at other lengths.
    async with contextlib.aclosing(model.stream("z", max_tokens=POSITIONS)) as early:
        await anext(early)
        assert await ask_together(model) == wanted
    assert max(len(set(lengths)) for lengths, _ in steps) >= 2
    assert not model.backend.statistics().counts["batch_reruns"]


async def test_a_graph_that_ignores_its_mask_gets_no_padding(
    open_decoder, steps, caplog
):
    model = await open_decoder({"masks": False, "is_turned": True})
    assert "only sequences of equal length share their steps" in caplog.text
    steps.clear()
    prompts = ["hello", "a", "world"]
    result = await model.result({"text_input": texts(*prompts)}, max_tokens=40)
    assert list(result.outputs["text_output"]) == [
        expected(prompt, 40).encode() for prompt in prompts
    ]
    assert {(len(lengths), len(set(lengths))) for lengths, _ in steps} == {
        (1, 1),
        (2, 1),
    }


async def test_a_cache_of_another_layout_has_a_prefix_cache_too(open_decoder):
    model, prompt = await open_decoder({"is_turned": True}), "abcdefghijk" * 4
    for cached in (0, 32):
        result = await model.result({"text_input": texts(prompt)}, max_tokens=40)
        assert result.outputs["text_output"] == expected(prompt, 40).encode()
        assert result.generation.cached_tokens == cached


async def test_rounding_in_a_batch_decides_no_token(open_decoder, monkeypatch):
    original, noise = EXTEND, np.random.default_rng(0)

    def step(decoder, cache, tokens):
        logits = original(decoder, cache, tokens)
        return logits + noise.uniform(-0.4, 0.4, logits.shape) * (len(tokens) > 1)

    model = await open_decoder()
    replace_steps(monkeypatch, step)
    inputs, wanted = {"text_input": texts("a", "bc")}, answers({"a": 60, "bc": 60})

    async def is_right():
        result = await model.result(inputs, max_tokens=60)
        return [text.decode() for text in result.outputs["text_output"]] == wanted

    assert not await is_right()
    layout = model.backend._runner.plan.layout  # noqa: SLF001
    object.__setattr__(layout, "tie_margin", 0.8)
    assert await is_right()


async def test_the_caches_keep_within_their_budget(open_decoder, steps):
    budget = 200 * TOKEN_BYTES
    model = await open_decoder(
        pipeline={"type": "text_generation", "max_cache_bytes": budget}
    )
    steps.clear()
    prompts = ["a", "bb", "ccc", "dddd"]
    result = await model.result({"text_input": texts(*prompts)}, max_tokens=90)
    assert list(result.outputs["text_output"]) == [
        expected(prompt, 90).encode() for prompt in prompts
    ]
    assert budget / 2 < max(size for _, size in steps) <= budget
    assert model.backend.statistics().counts["preemptions"]
    assert len(await model.generate("a", max_tokens=1000)) == 191
    with pytest.raises(InvalidRequest, match=r"250 tokens need .* `max_cache_bytes`"):
        await model.generate("a" * 250)


async def test_a_caller_who_leaves_frees_its_slot_within_a_step(
    open_decoder, steps, monkeypatch
):
    model = await open_decoder(max_batch_size=1)
    with held_back(monkeypatch, Decoder, "extend") as entered:
        leaving = asyncio.create_task(model.generate("a", max_tokens=POSITIONS))
        await until(entered.is_set)
        waiting = asyncio.create_task(model.generate("hello", max_tokens=1))
        await until(lambda: model.backend.statistics().queued)
        leaving.cancel()
        await asyncio.wait([leaving])
        steps.clear()
    assert await waiting == expected("hello", 1)
    assert len(steps) <= 1


async def test_a_request_times_out_while_the_only_slot_is_taken(
    open_decoder, monkeypatch
):
    model = await open_decoder(max_batch_size=1)
    with held_back(monkeypatch, Decoder, "extend") as entered:
        running = asyncio.create_task(model.generate("a", max_tokens=5))
        await until(entered.is_set)
        deadline = time.monotonic() + 0.02
        late = asyncio.ensure_future(anext(model.stream("late", deadline=deadline)))
        await until(lambda: time.monotonic() > deadline)
    with pytest.raises(TimedOut):
        await late
    assert await running == expected("a", 5)


async def test_a_large_request_takes_turns_with_a_later_one(open_decoder, monkeypatch):
    model = await open_decoder(max_batch_size=2)
    many = {"text_input": texts(*["a"] * 100)}
    with held_back(monkeypatch, Decoder, "extend") as entered:
        large = asyncio.create_task(model.result(many, max_tokens=20))
        await until(entered.is_set)
        queued = model.backend.statistics().queued
        small = asyncio.create_task(model.generate("hello", max_tokens=5))
        await until(lambda: model.backend.statistics().queued > queued)
    assert await first_to_finish(large, small) is small
    assert small.result() == expected("hello", 5)
    assert set(large.result().outputs["text_output"]) == {expected("a", 20).encode()}


@pytest.mark.parametrize("cache_tokens", [10**6, 2200])
async def test_a_request_that_has_every_place_gives_one_up(open_decoder, cache_tokens):
    own = {"type": "text_generation", "max_cache_bytes": cache_tokens * TOKEN_BYTES}
    model = await open_decoder(pipeline=own)
    inputs, parameters = {"text_input": texts(*["a"] * 32)}, {"max_tokens": 150}
    many = model.backend.stream(InferRequest("many", inputs, parameters, False, 1e9))
    parts = [await anext(many)]
    while len(parts) < 70:
        parts.append(await anext(many))

    async def read_on():
        async for part in many:
            parts.append(part)

    reading = asyncio.create_task(read_on())
    assert await model.generate("hello", max_tokens=2) == expected("hello", 2)
    assert not any(
        any(delta.finish_reason for delta in part.reply.all_deltas()) for part in parts
    )
    await reading
    whole = sum(
        (output_tensors(part)["text_output"] for part in parts[1:]),
        output_tensors(parts[0])["text_output"],
    )
    assert set(whole) == {expected("a", 150).encode()}


async def test_a_stream_that_is_not_read_is_paused(open_decoder, steps):
    model = await open_decoder()
    inputs, parameters = {"text_input": texts(*["a"] * 1024)}, {"max_tokens": 2000}
    many = model.backend.stream(InferRequest("many", inputs, parameters, False, 1e9))
    async with contextlib.aclosing(many):
        await anext(many)
        steps.clear()
        # This takes 300 turns of the loop, in most of which it has to be alone.
        assert await model.generate("b", max_tokens=300) == expected("b", 300)
        assert sum(len(lengths) for lengths, _ in steps) < 300 + 32 * 20
        for _ in range(100):
            await anext(many)


async def test_a_sequence_that_breaks_its_batch_fails_alone(open_decoder, monkeypatch):
    original, has_met = EXTEND, False

    def step(decoder, cache, tokens):
        nonlocal has_met
        is_among = any(length >= 1000 for length in cache.lengths)
        has_met |= is_among and len(tokens) > 1
        if is_among and has_met:
            raise InvalidRequest("broken")
        return original(decoder, cache, tokens)

    model = await open_decoder()
    replace_steps(monkeypatch, step)
    bad = model.stream("b" * 1000, max_tokens=POSITIONS)
    await anext(bad)
    assert await model.generate("hello", max_tokens=30) == expected("hello", 30)
    with pytest.raises(InvalidRequest, match="broken"):
        [part async for part in bad]
    assert model.backend.statistics().counts["batch_reruns"] == 1


async def test_the_context_ends_a_text_and_refuses_a_longer_prompt(open_decoder):
    model = await open_decoder()
    result = await model.result({"text_input": texts("a" * 2040)}, max_tokens=99)
    assert result.outputs["text_output"][0].decode() == expected("a" * 2040, 8)
    assert [delta.finish_reason for delta in result.reply.all_deltas()] == ["length"]
    with pytest.raises(InvalidRequest, match=r"has 2049 tokens, .* context has 2048"):
        await model.generate("a" * 2049)


async def test_closing_ends_the_streams_with_an_error(open_decoder):
    model = await open_decoder()
    stream = model.stream("a", max_tokens=POSITIONS)
    await anext(stream)
    await model.backend.close()
    with pytest.raises(Unavailable, match="unloaded"):
        [part async for part in stream]


async def test_a_model_that_states_no_length_has_that_of_its_cache(load_here, tmp_path):
    folder = hub.write(generators.save_decoder_only(tmp_path / "m"), config={})
    # Nor does its graph show a table of positions, if their ids are clipped.
    graph = generators.decoder_only()
    graph.graph.node[0].input[1] = "clipped"
    graph.graph.node.insert(0, graphs.node("Min", "position_ids last", "clipped"))
    graph.graph.initializer.append(numpy_helper.from_array(graphs.longs(999), "last"))
    graphs.save(folder, graph)
    own = {"type": "text_generation", "max_cache_bytes": 1000 * TOKEN_BYTES}
    model = await load_here(None, folder, pipeline=own)
    assert await model.generate("a" * 900, max_tokens=3) == expected("a" * 900, 3)


@pytest.mark.parametrize("end", [9999, -1, [9999, ord("Y")]])
async def test_an_end_token_that_the_graph_lacks_ends_nothing(load_here, tmp_path, end):
    folder = generators.save_decoder_only(tmp_path / "m")
    model = await load_here(None, generators.save_files(folder, eos_token_id=end))
    assert await model.generate("a", max_tokens=3, min_tokens=1) == expected("a", 3)


async def test_the_tokenizer_s_end_token_ends_a_chat_and_a_stop_may_name_it(
    load_here, tmp_path
):
    folder = generators.save_files(
        generators.save_decoder_only(tmp_path / "m"), eos_token_id=0
    )
    own = {"eos_token": "</s>", "chat_template": generators.TEMPLATE}
    model = await load_here(None, hub.write(folder, tokenizer_config=own))
    chat = ChatRequest([{"role": "user", "content": "X"}])
    request = InferRequest("id", {}, {"max_tokens": 9}, False, 1e9, body=chat)
    assert (await model.infer(request)).outputs["text_output"] == b".Y"
    assert await model.generate("X", max_tokens=9, stop="</s>") == ".Y"
    assert await model.generate("X", max_tokens=9) != ".Y"


async def test_the_variants_of_onnx_community_are_served(load_here, tmp_path):
    folder = generators.save_encoder_decoder(tmp_path / "m", is_merged=True)
    (folder / "onnx").mkdir()
    for file in folder.glob("*.onnx"):
        file.rename(folder / f"onnx/{file.stem}_quantized.onnx")
    model = await load_here(None, folder)
    assert await model.generate("hello", max_tokens=5) == expected("hello", 5, True)


async def test_short_prompts_pass_a_long_one_that_waits_and_do_not_starve_it(
    open_decoder, monkeypatch
):
    """The budget holds the long prompt alone, and not beside any other sequence."""
    pipeline = {"type": "text_generation", "max_cache_bytes": 1980 * TOKEN_BYTES}
    model = await open_decoder(pipeline=pipeline)
    original = EXTEND
    slows_down = True

    def step(decoder, cache, tokens):
        time.sleep(0.05 * slows_down)
        return original(decoder, cache, tokens)

    replace_steps(monkeypatch, step)
    finished = []

    async def ask(prompt, count):
        await model.generate(prompt, max_tokens=count)
        finished.append(prompt[0])

    async with contextlib.aclosing(model.stream("s", max_tokens=1500)) as senior:
        await anext(senior)
        long = asyncio.create_task(ask("l" * 1930, 1))
        while not model.backend.statistics().queued:
            await asyncio.sleep(0.01)
        await asyncio.wait_for(ask("a", 2), 30)
        overtaker = model.stream("o", max_tokens=1500)
        await anext(overtaker)
    async with contextlib.aclosing(overtaker):
        await asyncio.wait_for(long, 30)
        slows_down = False
        rest = [part async for part in overtaker]
    assert finished == ["a", "l"]
    assert rest[-1].generation.completion_tokens == 1500
    assert model.backend.statistics().counts["preemptions"] == 1
