"""The prefix cache, through a generator's whole backend."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.generation import cache_manager
from mlserver_onnx_openvino.generation.prefix_cache import PrefixCache, extend_keys
from tests.support import llamas
from tests.support.gates import watch_prefills
from tests.support.hub import texts

GRAPH = llamas.decoder()
SYSTEM = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 300))


@pytest.fixture
def open_llama(load_here, tmp_path):
    def open_it(provider=CPU, **options):
        folder, own = (
            llamas.save(tmp_path / "m"),
            {"type": "text_generation", **options},
        )
        return load_here(None, folder, providers=[provider], pipeline=own)

    return open_it


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens in each run that is no step."""
    seen = []
    watch_prefills(monkeypatch, lambda feed: seen.append(len(feed.tokens[0])))
    return seen


async def ask(model, prompt, max_tokens=20, **parameters):
    """The text, and how many of the prompt's tokens were cached."""
    inputs = {"text_input": texts(prompt)}
    result = await model.result(inputs, max_tokens=max_tokens, **parameters)
    text = result.outputs["text_output"][0].decode()
    assert llamas.is_greedy(GRAPH, prompt, text)
    return text, result.generation.cached_tokens


@pytest.mark.parametrize("provider", [CPU, OPENVINO])
async def test_whole_blocks_of_prompts_and_answers_are_reused(open_llama, provider):
    model = await open_llama(provider)
    answer, cached = await ask(model, SYSTEM, max_tokens=40)
    assert cached == 0
    assert (await ask(model, SYSTEM))[1] == 288
    assert (await ask(model, SYSTEM + answer + "and then"))[1] == 336
    # One token has to run, for its logits.
    assert (await ask(model, SYSTEM[:64]))[1] == 63
    for same in (32, 40, 47):
        assert (await ask(model, SYSTEM[:same] + str(same) * 20))[1] == 32
    assert (await ask(model, "z" + SYSTEM[1:]))[1] == 0


async def test_nothing_is_shared_across_salts(open_llama):
    model = await open_llama()
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": ""}, {"prompt_cache_key": "a"}]
    for expected in (0, 288):
        for salt in salts:
            assert (await ask(model, SYSTEM, 1, **salt))[1] == expected


async def test_prompts_that_arrive_together_compute_their_prefix_once(
    open_llama, prefilled
):
    model = await open_llama()
    prefilled.clear()
    await asyncio.gather(*(ask(model, SYSTEM * 2 + end, 1) for end in "abcd"))
    assert sum(prefilled) < 600 + 4 * 16


async def test_it_keeps_within_the_budget_and_evicts_the_oldest(open_llama):
    model = await open_llama(max_cache_bytes=(budget := 700 * llamas.TOKEN_BYTES))
    for letter in "abcdefgh":
        await ask(model, letter + SYSTEM[:99], 1)
        assert 0 < model.backend.statistics().prefix_cache_bytes <= budget
    assert model.backend.statistics().counts["prefix_cache_evictions"]
    assert [(await ask(model, x + SYSTEM[:99], 1))[1] for x in "ha"] == [96, 0]
    # A running sequence comes first.
    await ask(model, SYSTEM * 2, 1)
    assert model.backend.statistics().prefix_cache_bytes < budget


async def test_it_does_not_grow_while_the_container_is_short_of_memory(
    open_llama, monkeypatch
):
    model = await open_llama()
    monkeypatch.setattr(cache_manager, "free_memory", lambda: 0)
    assert [(await ask(model, SYSTEM, 1))[1] for _ in range(2)] == [0, 0]


async def test_it_can_be_turned_off(open_llama):
    model = await open_llama(prefix_cache=False)
    assert [(await ask(model, SYSTEM, 1))[1] for _ in range(2)] == [0, 0]


async def test_a_preempted_sequence_goes_on_from_its_entries(
    load_here, tmp_path, prefilled
):
    folder = llamas.save(tmp_path / "m")
    model = await load_here(None, folder, providers=[CPU], max_batch_size=2)
    many = model.result(
        {"text_input": texts("a" + SYSTEM, "b" + SYSTEM)}, max_tokens=900
    )
    prefilled.clear()
    many = asyncio.create_task(many)
    while sum(prefilled) < 602:
        await asyncio.sleep(0)
    await ask(model, "hello", 2)
    result = await many
    assert model.backend.statistics().counts["preemptions"] == 1
    assert llamas.is_greedy(
        GRAPH, "b" + SYSTEM, result.outputs["text_output"][1].decode()
    )
    assert prefilled[6] == 5 and prefilled[7] <= 16
    assert result.generation.cached_tokens == 0


async def test_rounding_in_cached_entries_decides_no_token(open_llama, monkeypatch):
    model, original = await open_llama(), PrefixCache.match
    await ask(model, SYSTEM)

    def match(prefixes, keys):
        return [[a * 1.05 for a in block] for block in original(prefixes, keys)]

    monkeypatch.setattr(PrefixCache, "match", match)
    with pytest.raises(AssertionError):
        await ask(model, SYSTEM + "x", 100)
    layout = model.backend._runner.plan.layout  # noqa: SLF001
    object.__setattr__(layout, "tie_margin", 2.0)
    await ask(model, SYSTEM + "y", 30)


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=5), st.integers(0, 8))))
def test_every_block_that_is_kept_can_be_reached_and_is_the_right_one(stores):
    cache, sequences = PrefixCache(block_bytes=1), []
    for blocks, most in stores:
        extend_keys(keys := [], [token for token in blocks for _ in range(16)], b"")
        cache.store(keys, lambda index, blocks=blocks: blocks[: index + 1], most)
        sequences.append((blocks, keys))
        assert cache.size <= most and len(cache.match(keys)) == min(len(keys), most)
    reached = set()
    for blocks, keys in sequences:
        found = cache.match(keys)
        assert found == [blocks[: index + 1] for index in range(len(found))]
        reached |= set(map(tuple, found))
    assert len(reached) == cache.size
