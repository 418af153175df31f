"""Steps that give a sequence several tokens, by checking guesses at them."""

import asyncio
import math

import pytest

from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.generation.speculation.costs import StepCosts
from mlserver_onnx_openvino.generation.speculation.speculator import Speculator
from tests.support import checkpoints, generators
from tests.support.hub import texts

PROMPT = "hello"
COUNT = 60


FORMS = {
    "slots": lambda folder: (checkpoints.converted(folder), {}),
    "padded": lambda folder: (
        generators.save_decoder_only(folder),
        {"providers": [OPENVINO]},
    ),
    "pages": lambda folder: (checkpoints.converted(folder, 8), {}),
}
# The checkpoint has random weights, so this keeps it to letters.
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(97, 123)), 100)}
SCHEMA = {"type": "string", "minLength": 30, "pattern": "^[a-c]+$"}
REQUESTS = [
    {},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "no_repeat_ngram_size": 3},
    {"temperature": 1, "seed": 3, "top_p": 0.9},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]


@pytest.fixture(params=FORMS)
async def model(request, load_here, tmp_path):
    folder, settings = FORMS[request.param](tmp_path / "m")
    return await load_here(None, folder, **settings)


@pytest.fixture
def _free_guesses(monkeypatch):
    """Whether a guess is made then depends on no time."""
    monkeypatch.setattr(StepCosts, "of_a_guess", lambda *_: 0)


def guess(monkeypatch, text, wrong_at, count=4):
    """Has each step guess the next tokens of `text`, with one of them wrong."""

    def propose(_, batch):
        (sequence,) = batch
        done = len(sequence.output_ids)
        draft = list(text[done : min(done + count, len(text) - 1)].encode())
        if wrong_at < len(draft):
            draft[wrong_at] = ord("#")
        return [draft]

    monkeypatch.setattr(Speculator, "propose", propose)


def counts_of(model):
    counts = model.backend.statistics().counts
    return counts["drafted_tokens"], counts["accepted_tokens"]


async def plain_text(model, monkeypatch, prompt=PROMPT, **parameters):
    with monkeypatch.context() as patch:
        patch.setattr(StepCosts, "of_a_guess", lambda *_: 1)
        return await model.generate(prompt, max_tokens=COUNT, **LETTERS, **parameters)


async def test_right_guesses_save_steps_and_no_guess_changes_the_text(
    model, monkeypatch
):
    text = await plain_text(model, monkeypatch)
    assert counts_of(model) == (0, 0)
    for wrong_at in (0, 2, 4):
        guess(monkeypatch, text, wrong_at)
        _, before = counts_of(model)
        inputs = {"text_input": texts(PROMPT)}
        result = await model.result(inputs, max_tokens=COUNT, **LETTERS)
        assert result.reply.deltas[0].text == text
        # The prefill gives one token, and each step one more than its right guesses.
        steps = math.ceil((COUNT - 1) / (wrong_at + 1))
        assert len(result.batch_rows) == steps
        assert counts_of(model)[1] - before == COUNT - 1 - steps


async def test_a_stop_word_ends_a_stream_within_a_step(model, monkeypatch):
    text = await plain_text(model, monkeypatch)
    guess(monkeypatch, text, wrong_at=4)
    stop = text[7:9]
    stream = model.stream(PROMPT, max_tokens=COUNT, stop=stop, **LETTERS)
    parts = [part.reply.deltas[0].text async for part in stream]
    assert "".join(parts) == text[: text.index(stop)]


async def test_no_wrong_guess_reaches_the_prefix_cache(model, monkeypatch):
    text = await plain_text(model, monkeypatch, cache_salt="apart")
    with monkeypatch.context() as patch:
        count = 48 - len(PROMPT) + 1
        guess(patch, text[:count], wrong_at=1)
        await model.generate(PROMPT, max_tokens=count, **LETTERS)
    inputs = {"text_input": texts(PROMPT + text[:45])}
    result = await model.result(inputs, max_tokens=15, **LETTERS)
    assert result.generation.cached_tokens == 48
    assert result.reply.deltas[0].text == text[45:]


@pytest.mark.usefixtures("_free_guesses")
async def test_the_look_up_changes_no_kind_of_answer(model, monkeypatch):
    prompt = "abcabcaabbcc the quick brown fox jumps over the lazy dog"
    is_exact = model.placement.native_operators is not None
    for parameters in REQUESTS:
        text = await plain_text(model, monkeypatch, prompt, **parameters)
        before, _ = counts_of(model)
        assert text == await model.generate(
            prompt, max_tokens=COUNT, **LETTERS, **parameters
        )
        # Only our operators give the very logits that a seed needs.
        assert (counts_of(model)[0] > before) == (is_exact or "seed" not in parameters)


@pytest.mark.usefixtures("_free_guesses")
async def test_each_sequence_of_a_paged_batch_has_its_own_guesses(load_here, tmp_path):
    folder = checkpoints.converted(tmp_path / "m", 8)
    plain = await load_here(None, folder, pipeline={"speculation": False})
    model = await load_here(None, folder)
    prompts = ["abc" * 9, "x", "hello hello hello", "q" * 100]
    requests = [{"max_tokens": COUNT, **LETTERS, **each} for each in REQUESTS]
    requests.append({"max_tokens": 9, "num_beams": 2, **LETTERS})
    pairs = [(prompt, request) for prompt in prompts for request in requests]
    expected = [await plain.generate(prompt, **request) for prompt, request in pairs]
    together = (model.generate(prompt, **request) for prompt, request in pairs)
    assert await asyncio.gather(*together) == expected
    drafted, accepted = counts_of(model)
    assert counts_of(plain) == (0, 0) and drafted > accepted > 0


@pytest.mark.usefixtures("_free_guesses")
async def test_a_quantised_model_without_our_operators_makes_no_guess(
    load_here, tmp_path
):
    folder = checkpoints.converted(tmp_path / "m", 8)
    model = await load_here(None, folder, native_operators=False, providers=[CPU])
    assert await model.generate("abc" * 9, max_tokens=COUNT, **LETTERS)
    assert counts_of(model) == (0, 0)
