"""Log-probabilities, several choices, penalties and beams, against plain references."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.messages import CPU, OPENVINO, InferRequest
from mlserver_onnx_openvino.generation.beams import BeamSearch
from mlserver_onnx_openvino.generation.sampler import log_softmax
from mlserver_onnx_openvino.generation.sampling_params import SamplingParams
from mlserver_onnx_openvino.generation.text.requests import CompletionRequest
from tests.support import generators, llamas
from tests.support.gates import watch_prefills
from tests.support.hub import texts

GRAPH = llamas.decoder()


@pytest.fixture(params=[CPU, OPENVINO])
async def model(request, load_here, tmp_path):
    return await load_here(None, llamas.save(tmp_path / "m"), providers=[request.param])


@pytest.fixture
def runs(monkeypatch):
    """For each run of a prefill, its tokens and the rows of logits that it gave."""
    seen = []
    watch_prefills(
        monkeypatch,
        lambda feed: seen.append((len(feed.tokens[0]), feed.logits_to_keep)),
    )
    return seen


def complete(model, body, **parameters):
    return model.infer(InferRequest("id", {}, parameters, False, 1e9, body=body))


def best_beams(prompt, width, count):
    beams = [(0.0, prompt.encode())]
    for _ in range(count):
        rows = (log_softmax(llamas.logits(GRAPH, text)[-1]) for _, text in beams)
        grown = [
            (score + row[token], text + bytes([token]))
            for (score, text), row in zip(beams, rows, strict=True)
            for token in range(97, 123)
        ]
        beams = sorted(grown, reverse=True)[:width]
    return [text[len(prompt) :] for _, text in beams]


async def test_log_probabilities_are_the_model_s_own_and_choices_share_a_prefill(
    model, runs
):
    prompt = "lorem ipsum " * 25
    await model.generate(prompt, max_tokens=1)
    runs.clear()
    changed = {"temperature": 2.0, "presence_penalty": 1.0, "logit_bias": {"97": 1}}
    body = CompletionRequest([prompt], top_logprobs=3, echo=True)
    result = await complete(model, body, n=3, max_tokens=6, seed=0, **changed)
    assert runs == [(128, 128), (128, 128), (44, 44)]
    assert len(set(result.outputs["text_output"])) == 3
    assert (result.generation.prompt_tokens, result.generation.completion_tokens) == (
        300,
        18,
    )
    for index, text in enumerate(result.outputs["text_output"]):
        first, *entries = result.reply.deltas[index].logprobs
        assert (
            first == (b"l", None, [])
            and b"l" + b"".join(e.token for e in entries) == text
        )
        wanted = log_softmax(llamas.logits(GRAPH, text))[:-1]
        own = wanted[range(len(wanted)), list(text[1:])]
        assert_allclose([entry.logprob for entry in entries], own, atol=1e-3)
        tops = [[value for _, value in entry.top] for entry in entries]
        assert_allclose(tops, np.sort(wanted)[:, :-4:-1], atol=1e-3)

    scored = await complete(
        model, CompletionRequest([[104, 105]], 0, True), max_tokens=0
    )
    assert (
        scored.outputs["text_output"],
        [delta.finish_reason for delta in scored.reply.all_deltas()],
    ) == (
        b"hi",
        ["length"],
    )
    assert len(scored.reply.deltas[0].logprobs) == 2
    with pytest.raises(InvalidRequest, match="over 1048576 log-probabilities"):
        await complete(model, CompletionRequest(["a" * 2000] * 30, 20, True))


async def test_beams_are_the_same_alone_and_in_a_crowd_and_spoil_no_cache(model):
    prompts = ["hello", "a" * 125, "the quick brown fox"]
    wanted = [best_beams(prompt, 3, 8) for prompt in prompts]
    asked = (
        model.result({"text_input": texts(prompt)}, num_beams=3, n=3, max_tokens=8)
        for prompt in prompts
    )
    plain, *results = await asyncio.gather(model.generate("b", max_tokens=40), *asked)
    assert [list(result.outputs["text_output"]) for result in results] == wanted
    assert llamas.is_greedy(GRAPH, "b", plain)
    found = prompts[1] + await model.generate(prompts[1], num_beams=3, max_tokens=30)
    assert llamas.is_greedy(GRAPH, found, await model.generate(found, max_tokens=20))


async def test_penalties_biases_and_bad_words_change_the_choice_as_defined(
    load_here, tmp_path
):
    model = await load_here(None, llamas.save(tmp_path / "m"), providers=[CPU])
    rules = {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.3,
        "logit_bias": {"101": 2},
    }
    text = (await model.generate("hello", max_tokens=40, **rules)).encode()
    for index, row in enumerate(llamas.logits(GRAPH, b"hello" + text)[4:-1]):
        row[101] += 2
        for token, count in Counter(text[:index]).items():
            row[token] -= 0.5 + 0.3 * count
        assert row.argmax() == text[index]
    usual = await model.generate("hello", max_tokens=20)
    other = await model.generate("hello", max_tokens=20, bad_words=[usual[3:5]])
    assert usual[3:5] not in other and other[0] == usual[0]
    stopped = await model.generate("hello", stop_token_ids=[ord(usual[5])])
    assert stopped == usual[: usual.index(usual[5])]
    bias = dict.fromkeys(map(str, range(97, 123)), -100) | {str(generators.END): 100}
    for ignores, count in ((False, 1), (True, 5)):
        result = await model.result(
            {"text_input": texts("a")},
            logit_bias=bias,
            max_tokens=5,
            ignore_eos=ignores,
        )
        assert result.generation.completion_tokens == count


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_search_that_is_wide_enough_finds_the_best_of_all_texts(seed, penalty):
    """Token 0 ends a text, and the next token depends on the last."""
    table = log_softmax(np.random.default_rng(seed).normal(size=(3, 3)) * 2)
    options = SamplingParams(3, end_tokens=(0,), beams=16, length_penalty=penalty)
    search, best = BeamSearch(options, [1], lambda _: False), None
    while best is None:
        best = search.advance(table[[(1, *beam.ids)[-1] for beam in search.running]])
    every = [
        ids
        for length in (1, 2, 3)
        for ids in itertools.product(range(3), repeat=length)
        if 0 not in ids[:-1] and (ids[-1] == 0 or length == 3)
    ]
    scores = {
        ids: table[(1, *ids[:-1]), ids].sum() / len(ids) ** penalty for ids in every
    }
    assert best.score == pytest.approx(max(scores.values())) == scores[best.ids]


async def test_an_encoder_decoder_gets_the_beams_of_its_own_config(load_here, tmp_path):
    folder = generators.save_encoder_decoder(tmp_path / "m")
    generators.save_files(folder, num_beams=4, max_new_tokens=40)
    model = await load_here(None, folder, providers=[CPU])
    prompts = ["What is it?", "a", "the quick brown fox"]
    alone = [await model.generate(prompt) for prompt in prompts]
    assert await asyncio.gather(*map(model.generate, prompts)) == alone
    greedy = await model.generate(prompts[0], num_beams=1)
    assert alone[0] != greedy == generators.expected(prompts[0], 40, True)
