"""A tiny Whisper on real sessions, its features, and the rules for its tokens."""

import asyncio

import numpy as np
import pytest

from mlserver_onnx_openvino.config.hub.whisper import Extractor, language_code
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.generation.decoder import Decoder
from mlserver_onnx_openvino.tasks.speech.features import FeatureExtractor
from mlserver_onnx_openvino.tasks.speech.rules import SpeechRules, SpeechTokens
from mlserver_onnx_openvino.tasks.speech_recognition import SpeechRecognition
from tests.support import whisper
from tests.support.hub import texts
from tests.support.whisper import (
    END,
    HIGH,
    LOW,
    NO_TIMES,
    RATE,
    ZERO,
    encoded,
    syllables,
)

TONE = syllables(LOW)
TOKENS = SpeechTokens(
    END,
    whisper.START,
    whisper.PREVIOUS,
    whisper.NO_SPEECH,
    NO_TIMES,
    {},
    {},
    (),
    (),
    50,
)


async def test_it_finds_the_language_and_each_caller_gets_its_own_text(
    load_here, tmp_path
):
    model = await load_here(None, whisper.save(tmp_path / "w"))
    assert model.backend.info.task.name == "speech_recognition"
    assert (
        model.backend.source.spec().verification.generation.layout.takes_mixed_batches
    )
    low, high = encoded(TONE), encoded(syllables(HIGH))

    async def hear(*files, **parameters):
        result = await model.result({"audio": texts(*files)}, **parameters)
        return [text.decode() for text in result.outputs["text_output"]], result

    assert (await hear(low, high, encoded(TONE * 0)))[0] == ["aé", "bé", ""]
    # Prompts of different lengths put the sequences at different positions.
    asked = [hear([low, high][n % 2], prompt="<|en|>"[:n]) for n in range(7)]
    found = await asyncio.gather(*asked)
    assert [text for (text,), _ in found] == ["aé", "bé"] * 3 + ["aé"]
    assert max(rows for _, result in found for rows in result.batch_rows or [0]) > 1
    for parameters, words in [
        ({"language": "xx"}, "expected one of de en"),
        ({"task": "sing"}, "'task'"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            await hear(low, **parameters)
    with pytest.raises(
        InvalidRequest, match="element 1 of input 'audio': expected a WAV"
    ):
        await hear(low, b"junk")


async def test_languages_and_prompts_are_taken_as_clients_send_them(
    load_here, tmp_path, monkeypatch
):
    model = await load_here(None, whisper.save(tmp_path / "w"))
    prompts = []
    prefill = Decoder.start

    def note(decoder, prompt, *others):
        prompts.append(prompt.tokens)
        return prefill(decoder, prompt, *others)

    monkeypatch.setattr(Decoder, "start", note)
    inputs = {"audio": texts(encoded(TONE))}
    for language in ("en-US", "de_AT", "German"):
        result = await model.result(inputs, language=language, prompt="a" * 890 + "xyz")
        assert result.outputs["text_output"][0].decode() == "aé"
    assert [language_code(x) for x in ("nb", "zh-Hant", "iw", "yue")] == [
        "no",
        "zh",
        "he",
        "yue",
    ]
    assert bytes(prompts[-1][1:-1]) == b"a" * 28 + b"xyz"


async def test_a_window_is_encoded_once_however_often_it_is_decoded(
    load_here, tmp_path, monkeypatch
):
    model = await load_here(None, whisper.save(tmp_path / "w"))
    stages = []
    run = Decoder._run  # noqa: SLF001

    def note(decoder, stage, values):
        stages.append(stage)
        return run(decoder, stage, values)

    monkeypatch.setattr(Decoder, "_run", note)
    # With a prompt, the language is found by a sequence of its own.
    await model.result({"audio": texts(encoded(TONE))}, prompt="x")
    assert stages.count("first") > 1 and stages.count("encoder") == 1


async def test_others_pass_between_the_windows_of_silent_files(load_here, tmp_path):
    model = await load_here(None, whisper.save(tmp_path / "w"))
    silence = encoded(np.zeros(RATE * 600, "f"), "flac", "flac")
    crowd = [
        asyncio.create_task(model.result({"audio": texts(*[silence] * 48)}))
        for _ in range(2)
    ]
    await asyncio.sleep(0)
    for _ in range(3):
        result = await model.result({"audio": texts(encoded(TONE))})
        assert result.outputs["text_output"][0].decode() == "aé"
    assert [task.cancel() for task in crowd] == [True, True]


async def test_a_silent_default_track_is_no_answer_for_the_others(load_here, tmp_path):
    model = await load_here(None, whisper.save(tmp_path / "w"))
    file = whisper.with_tracks([TONE * 0, TONE], default=0)
    with pytest.raises(
        InvalidRequest, match="2 audio tracks, and its default one has no"
    ):
        await model.result({"audio": texts(file)})


async def test_an_export_without_a_cache_gets_whispers_own_command(load_here, tmp_path):
    with pytest.raises(
        LoadError, match="--task automatic-speech-recognition-with-past"
    ):
        await load_here(None, whisper.save(tmp_path / "w", has_cache=False))


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ([], range(ZERO, ZERO + 51)),
        ([ZERO + 5], range(NO_TIMES)),
        ([ZERO + 5, 97], [*range(NO_TIMES), *range(ZERO + 6, ZERO + 60)]),
        (
            [ZERO + 5, 97, ZERO + 9],
            [*range(END, NO_TIMES), *range(ZERO + 9, ZERO + 60)],
        ),
    ],
)
def test_timestamps_come_in_pairs_and_in_order(body, allowed):
    rules = SpeechRules(TOKENS, [], 0)
    for length in range(len(body) + 1):
        scores = np.where(np.arange(ZERO + 60) < ZERO, 0, -9).astype("f")
        rules(body[:length], scores)
    assert np.flatnonzero(np.isfinite(scores)).tolist() == list(allowed)


def test_the_features_are_whispers():
    """These values are from transformers' WhisperFeatureExtractor."""
    features = FeatureExtractor(Extractor(), (80, 3000)).features(
        np.sin(np.arange(8000) ** 2 / 9000).astype("f")
    )
    found = features[[0, 20, 50, 79, 79], [0, 8, 25, 50, 2999]]
    assert np.allclose(found, [1.11225, 1.43383, 0.4793, 0.4787, -0.45288], atol=1e-4)


def test_agreement_counts_words_whatever_their_case():
    a, b = ({"text_output": texts(t)} for t in ("One, two 日本.", "one too 日本"))
    assert SpeechRecognition.measure.compare(a, b).mean() == 0.75
