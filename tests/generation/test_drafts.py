"""Steps that give a sequence several tokens, by checking guesses at them."""

import math
from dataclasses import replace

import pytest

from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.tasks.text_generation import TextGeneration
from tests.support import generators
from tests.support.hub import texts

PROMPT = "hello"
COUNT = 60


@pytest.fixture(params=[CPU, OPENVINO])
async def model(request, load_here, tmp_path):
    """The CPU provider has a cache of slots, and OpenVINO a padded one."""
    folder = generators.save_decoder_only(tmp_path / "m")
    return await load_here(None, folder, providers=[request.param])


def guess(monkeypatch, text, wrong_at):
    """Has each step guess the next four tokens of `text`, with one of them wrong."""
    preprocess = TextGeneration.preprocess

    def propose(tokens, limit):
        done = len(tokens) - len(PROMPT)
        draft = list(text[done : done + 4].encode())
        if wrong_at < len(draft):
            draft[wrong_at] = ord("#")
        return draft[:limit]

    def with_proposer(*arguments):
        return [replace(spec, proposer=propose) for spec in preprocess(*arguments)]

    monkeypatch.setattr(TextGeneration, "preprocess", with_proposer)


@pytest.mark.parametrize("wrong_at", [0, 2, 4])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1, "seed": 3, "repetition_penalty": 1.3}]
)
async def test_right_guesses_save_steps_and_no_guess_changes_the_text(
    model, monkeypatch, wrong_at, sampling
):
    parameters = {"max_tokens": COUNT, **sampling}
    text = await model.generate(PROMPT, **parameters)
    guess(monkeypatch, text, wrong_at)
    result = await model.result({"text_input": texts(PROMPT)}, **parameters)
    assert result.reply.deltas[0].text == text
    # The prefill gives the first token, and each step one more than its right guesses.
    assert len(result.batch_rows) == math.ceil((COUNT - 1) / (wrong_at + 1))


async def test_a_stop_word_ends_the_text_within_a_step(model, monkeypatch):
    text = generators.expected(PROMPT, COUNT)
    guess(monkeypatch, text, wrong_at=4)
    stop = text[7:9]
    stopped = await model.generate(PROMPT, max_tokens=COUNT, stop=stop)
    assert stopped == text[: text.index(stop)]


async def test_no_wrong_guess_reaches_the_prefix_cache(model, monkeypatch):
    text = generators.expected(PROMPT, COUNT)
    with monkeypatch.context() as patch:
        guess(patch, text, wrong_at=1)
        await model.generate(PROMPT, max_tokens=48 - len(PROMPT) + 1)
    result = await model.result(
        {"text_input": texts(PROMPT + text[:45])}, max_tokens=15
    )
    assert result.generation.cached_tokens == 48
    assert result.reply.deltas[0].text == text[45:]
