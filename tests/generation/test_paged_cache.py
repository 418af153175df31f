"""The engine with a paged cache, in which one run mixes any sequences."""

import asyncio
import gc

import pytest

from mlserver_onnx_openvino.generation.decoder import Decoder
from mlserver_onnx_openvino.generation.paged_cache import Page
from mlserver_onnx_openvino.generation.scheduler import Scheduler
from tests.support import checkpoints
from tests.support.gates import held_back, until
from tests.support.hub import texts

NO_GUESSES = {"speculation": False}
CROWD = ["a", "hello" * 9, "hello" * 9 + "!", "q" * 700, "the quick brown fox"]


@pytest.fixture
def open_paged(load_here, tmp_path):
    folder = checkpoints.converted(tmp_path / "m", 8)
    return lambda **options: load_here(None, folder, pipeline=NO_GUESSES | options)


@pytest.fixture
def runs(monkeypatch):
    """For each run, the number of tokens of each of its rows."""
    sizes = []
    extend_rows = Decoder.extend_rows

    def note_and_extend(decoder, chunks):
        sizes.append([len(chunk.tokens) for chunk in chunks])
        return extend_rows(decoder, chunks)

    monkeypatch.setattr(Decoder, "extend_rows", note_and_extend)
    return sizes


async def tokens_of(model, *prompts, count=40, **parameters):
    inputs = {"text_input": texts(*prompts)}
    result = await model.result(
        inputs, max_tokens=count, min_tokens=count, **parameters
    )
    return [delta.token_ids for delta in result.reply.all_deltas()]


@pytest.mark.parametrize(
    "parameters", [{}, {"temperature": 1, "seed": 1, "n": 3}, {"num_beams": 3}]
)
async def test_a_crowd_and_preemptions_change_no_token(open_paged, parameters):
    alone = await open_paged(prefix_cache=False)
    expected = [await tokens_of(alone, prompt, **parameters) for prompt in CROWD]
    layout = alone.backend._runner.plan.layout  # noqa: SLF001
    room = parameters.get("num_beams", 1) * layout.row_bytes(780, 0)
    for model in (await open_paged(), await open_paged(max_cache_bytes=room)):
        crowd = (tokens_of(model, prompt, **parameters) for prompt in CROWD * 2)
        assert await asyncio.gather(*crowd) == expected * 2
    # These two fit at their start, and then outgrow the room.
    growing = "a" * 300, "b" * 300
    expected = await tokens_of(alone, *growing, count=150, **parameters)
    assert await tokens_of(model, *growing, count=150, **parameters) == expected
    assert model.backend.statistics().counts["preemptions"]


async def test_short_prompts_share_a_prefill_and_a_common_start_is_read_once(
    open_paged, runs
):
    model = await open_paged()
    runs.clear()
    await tokens_of(model, "a" * 20, "b" * 30, "c" * 40, count=1)
    assert runs == [[20, 30, 40]]
    runs.clear()
    await tokens_of(model, "d" * 64 + "x", "d" * 64 + "yy", "d" * 64 + "zzz", count=1)
    assert runs == [[65], [2, 3]]


async def test_a_short_chat_has_a_token_in_each_run_of_a_long_prompt(
    open_paged, runs, monkeypatch
):
    model = await open_paged()
    runs.clear()
    with held_back(monkeypatch, Scheduler, "schedule") as entered:
        short = asyncio.create_task(tokens_of(model, "hi"))
        await until(entered.is_set)
        long = asyncio.create_task(tokens_of(model, "q" * 900, count=1))
        await until(lambda: model.backend.statistics().queued == 2)
    await asyncio.gather(short, long)
    assert runs[:20] == [[2], *[[1, 48]] * 18, [1, 36]]


async def test_a_new_prompt_goes_before_the_next_chunk_of_a_long_one(
    open_paged, runs, monkeypatch
):
    model = await open_paged()
    runs.clear()
    with held_back(monkeypatch, Decoder, "extend_rows") as entered:
        long = asyncio.create_task(tokens_of(model, "q" * 900, count=1))
        await until(entered.is_set)
        short = asyncio.create_task(tokens_of(model, "hi", count=1))
        await until(lambda: model.backend.statistics().queued == 1)
    await asyncio.gather(short, long)
    assert runs[:2] == [[256], [2, 240]]


async def test_a_run_that_fails_harms_only_the_sequence_that_caused_it(
    open_paged, monkeypatch
):
    model = await open_paged()
    expected = await tokens_of(model, "hello")
    extend_rows = Decoder.extend_rows

    def fail_on_a_mark(decoder, chunks):
        if any(list(chunk.tokens[:3]) == list(b"###") for chunk in chunks):
            raise RuntimeError("marked")
        return extend_rows(decoder, chunks)

    monkeypatch.setattr(Decoder, "extend_rows", fail_on_a_mark)
    crowd = (tokens_of(model, prompt) for prompt in ("hello", "###", "hello"))
    first, failed, last = await asyncio.gather(*crowd, return_exceptions=True)
    assert first == last == expected and isinstance(failed, Exception)


async def test_every_page_returns_to_the_pool(open_paged):
    model = await open_paged(prefix_cache=False)
    pool = model.backend._runner.decoder._pool  # noqa: SLF001
    for _ in range(3):
        await tokens_of(model, *CROWD, num_beams=2)
    await until(lambda: not model.backend._engine._scheduler.running)  # noqa: SLF001
    await tokens_of(model, "a", count=1)
    pages = [each for each in gc.get_objects() if type(each) is Page]
    assert sum(page._pool is pool for page in pages) <= 1  # noqa: SLF001
    assert len(pool.tensor) < 100
