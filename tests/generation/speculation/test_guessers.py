"""The look-up, the draft model, and the rule for when a guess pays."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.generation.speculation.costs import Record, StepCosts
from mlserver_onnx_openvino.generation.speculation.draft_model import DraftModel
from mlserver_onnx_openvino.generation.speculation.lookup import PromptLookup
from mlserver_onnx_openvino.loading import memory
from tests.support import checkpoints, generators
from tests.support.hub import texts

# Sharp logits make a draft model sure of its guesses.
SHARP = {
    name: values * (50 if name == "lm_head.weight" else 1)
    for name, values in checkpoints.tensors_of().items()
}


@given(st.lists(st.sampled_from([0, 1, 0xD800, 300_000]), max_size=40))
def test_the_look_up_finds_the_latest_of_the_longest_matches(tokens):
    lookup = PromptLookup()
    lookup.extend(tokens[:3])
    lookup.extend(tokens[3:])
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, min(end, 16) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    length, end = max(matches, default=(0, len(tokens)))
    assert lookup.longest_match(5) == (length, tokens[end : end + 5])


@pytest.mark.parametrize(("sequences", "pays"), [(1, True), (8, True), (64, False)])
def test_no_guess_pays_in_a_batch_that_is_bound_by_its_arithmetic(sequences, pays):
    costs = StepCosts()
    costs.note_run(256, seconds=0.512)
    costs.note_decoding(sequences, seconds=max(0.05, 0.002 * sequences))
    assert (costs.of_a_guess(sequences) < 1) == pays


def test_a_guesser_that_keeps_failing_is_believed_less():
    record = Record()
    assert record.corrected(0.5) == 0.5
    for _ in range(20):
        record.note([0.5, 0.6, 0.7], accepted=0)
    assert record.corrected(0.5) < 0.1


@pytest.fixture
def _free_guesses(monkeypatch):
    monkeypatch.setattr(StepCosts, "of_a_guess", lambda *_: 0)
    monkeypatch.setattr(StepCosts, "in_tokens", lambda *_: 0)


@pytest.mark.usefixtures("_free_guesses")
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
async def test_a_draft_model_saves_steps_if_it_is_right_and_never_changes_the_answer(
    load_here, tmp_path, bits, family
):
    folder = checkpoints.converted(tmp_path / "m", bits, tensors=SHARP)
    tensors = SHARP if family == "llama" else None
    checkpoints.converted(
        folder / "small", bits, checkpoints.FAMILIES[family], tensors=tensors
    )
    plain = await load_here(None, folder, pipeline={"speculation": False})
    model = await load_here(None, folder, pipeline={"draft_model": "small"})
    # The draft model needs more than one run to read this.
    inputs = {"text_input": texts("the quick brown fox " * 30)}
    expected, actual = [
        await each.result(inputs, max_tokens=60, min_tokens=60)
        for each in (plain, model)
    ]
    assert actual.reply.deltas[0].token_ids == expected.reply.deltas[0].token_ids
    assert (len(actual.batch_rows) < 15) == (family == "llama")


@pytest.mark.usefixtures("_free_guesses")
async def test_a_draft_model_that_fails_harms_no_answer(
    load_here, tmp_path, monkeypatch, caplog
):
    folder = generators.save_decoder_only(tmp_path / "m")
    model = await load_here(None, folder, pipeline={"draft_model": "."})
    monkeypatch.setattr(DraftModel, "catch_up", lambda *_: 1 / 0)
    assert await model.generate("hello", max_tokens=9) == generators.expected(
        "hello", 9
    )
    assert caplog.text.count("the draft model is dropped") == 1


async def test_two_models_that_fit_only_apart_are_refused(
    load_here, tmp_path, monkeypatch
):
    folder = checkpoints.converted(tmp_path / "m")
    with (folder / "model.onnx_data").open("ab") as sparse:
        sparse.truncate(500_000_000)
    monkeypatch.setattr(memory, "free_memory", lambda: 1e9)
    monkeypatch.setattr(memory, "is_in_memory", lambda _: False)
    with pytest.raises(LoadError, match=r"needs 1.3 GB .* alone would need 800 MB"):
        await load_here(None, folder, pipeline={"draft_model": "."})


async def test_without_speculation_a_draft_model_is_not_loaded(load_here, tmp_path):
    folder = generators.save_decoder_only(tmp_path / "m")
    pipeline = {"draft_model": "nowhere", "speculation": False}
    model = await load_here(None, folder, pipeline=pipeline)
    assert await model.generate("hi", max_tokens=4) == generators.expected("hi", 4)


async def test_a_draft_model_that_cannot_work_is_refused(load_here, tmp_path):
    folder = checkpoints.converted(tmp_path / "m", 8)
    file = checkpoints.converted(tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["ab"] = vocabulary.pop("<0x05>")
    file.write_text(json.dumps(tokenizer))
    generators.save_encoder_decoder(tmp_path / "t5")
    for location, settings, cause in [
        ("nowhere", {}, "nowhere does not exist"),
        ("../other", {}, "expected the model's own tokenizer, but its token 5 is 'ab'"),
        ("../t5", {}, "../t5 is no language model without an encoder"),
        (".", {"native_operators": False}, "the model itself cannot check guesses"),
    ]:
        with pytest.raises(LoadError, match=f"pipeline.draft_model: {cause}"):
            await load_here(
                None, folder, pipeline={"draft_model": location}, **settings
            )
