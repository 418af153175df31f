"""Sound files, a tiny Whisper on real sessions, and the cuts between windows."""

import asyncio
import base64
import contextlib
import io
import tracemalloc
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.hub.tokenizer import FastVocabulary
from mlserver_onnx_openvino.config.hub.whisper import Extractor
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.generation.layout import CacheLayout
from mlserver_onnx_openvino.generation.sampler import Sampler
from mlserver_onnx_openvino.generation.speech_rules import SpeechRules, SpeechTokens
from mlserver_onnx_openvino.tasks.speech_recognition import SpeechRecognition
from mlserver_onnx_openvino.tasks.support.listening import Listener
from mlserver_onnx_openvino.tasks.support.sounds import Sound
from mlserver_onnx_openvino.tasks.support.transcriber import (
    Transcriber,
    Wanted,
    Whisper,
)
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


def samples_of(data, max_seconds=100):
    return Sound(data, RATE, max_seconds).peek(10**9)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s16le", 8000, "mono"),
        ("wav", "pcm_f32le", 96000, "7.1"),
        ("flac", "flac", 44100, "stereo"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ogg", "libopus", 48000, "stereo"),
        ("webm", "libopus", 48000, "mono"),
        ("ipod", "aac", 22050, "mono"),
    ],
    ids=str,
)
def test_every_format_gives_the_same_sound(form):
    found = samples_of(encoded(TONE, *form))
    assert 0 <= len(found) - len(TONE) < RATE / 10
    # An encoder may put some silence first.
    delay = np.correlate(found, TONE, "valid").argmax()
    assert np.corrcoef(found[delay:][: len(TONE)], TONE)[0, 1] > 0.99


def test_base64_and_equal_channels_change_nothing():
    mono = encoded(TONE)
    start = mono.index(b"data") + 8
    pairs = np.frombuffer(mono[start:], "<i2").repeat(2).tobytes()
    with wave.open(stereo := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(pairs)
    for other in (
        stereo.getvalue(),
        b"data:audio/wav;base64," + base64.b64encode(mono),
    ):
        assert np.array_equal(samples_of(other), samples_of(mono))


def test_a_playlist_opens_no_other_file(tmp_path):
    (path := tmp_path / "private.wav").write_bytes(encoded(TONE))
    for text in (
        f"ffconcat version 1.0\nfile {path}\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST",
    ):
        with pytest.raises(InvalidRequest, match="expected a WAV, FLAC"):
            samples_of(text.encode())


FILES = [
    encoded(TONE[:4000], *form)
    for form in [(), ("flac", "flac"), ("ogg", "libopus"), ("ipod", "aac")]
]


@given(
    st.sampled_from(FILES),
    st.integers(0, 400),
    st.binary(max_size=4),
    st.integers(0, 9000),
)
def test_a_damaged_file_gives_samples_or_a_400(data, at, patch, length):
    with contextlib.suppress(InvalidRequest):
        found = samples_of((data[:at] + patch + data[at + len(patch) :])[:length])
        assert found.dtype == np.float32 and np.isfinite(found).all()


def test_a_long_sound_is_refused_unheard_or_read_in_bounded_memory():
    data = encoded(np.zeros(RATE * 600, "f"), "flac", "flac")
    with pytest.raises(InvalidRequest, match="over the limit of 599 seconds"):
        Sound(data, RATE, 599)
    sound = Sound(data, RATE, 601)
    tracemalloc.start()
    while count := len(sound.peek(RATE * 30)):
        sound.skip(count)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sound.position == RATE * 600 and peak < 10e6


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
        ({"prompt": "a" * 40}, "over the model's 31 tokens"),
        ({"task": "sing"}, "'task'"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            await hear(low, **parameters)
    with pytest.raises(
        InvalidRequest, match="element 1 of input 'audio': expected a WAV"
    ):
        await hear(low, b"junk")


async def test_an_export_without_a_cache_gets_whispers_own_command(load_here, tmp_path):
    with pytest.raises(
        LoadError, match="--task automatic-speech-recognition-with-past"
    ):
        await load_here(None, whisper.save(tmp_path / "w", has_cache=False))


def transcribe(samples, answer):
    """`answer` plays the model: from a window's start and end to its tokens."""
    layout = CacheLayout((), (), True, (80, 3000), 1500)
    listener, sound = (
        Listener(Extractor(), layout.features),
        Sound(encoded(samples), RATE, 999),
    )
    model = Whisper(TOKENS, FastVocabulary(whisper.tokenizer()), listener, layout, 200)
    transcriber, made = (
        Transcriber(model, sound, Wanted("en", "transcribe", (), 0, True)),
        None,
    )
    with contextlib.suppress(StopIteration):
        rounds = transcriber.run()
        while spec := rounds.send(made):
            features, start = spec.prompt.encoder_inputs.values, sound.position / RATE
            end = start + np.flatnonzero(features.max(0) > features.min())[-1] / 100
            sampler, made = Sampler(spec.sampling, spec.prompt.tokens), []
            wanted = answer(start, end, spec.sampling.temperature)
            for token in wanted[: spec.sampling.max_tokens]:
                logits = np.zeros(ZERO + 1501, "f")
                logits[token] = 60
                assert sampler.choose(logits) == token
                sampler.append(token)
                made.append(token)
    return transcriber.segments


@pytest.mark.parametrize("leaves_out", [0, 1, 3])
@pytest.mark.parametrize("announces", [False, True])
def test_no_word_is_lost_or_doubled_at_a_cut(leaves_out, announces):
    """The model writes any word that it hears in part, and its times are a bit off."""
    starts = np.cumsum(np.random.default_rng(0).uniform(3.4, 4, 26)) - 3
    samples = np.zeros(RATE * 100)
    for start in starts:
        samples[round(start * RATE) :][: 3 * RATE] = np.sin(np.arange(3 * RATE)) / 2

    def answer(begin, end, _):
        heard = [n for n, at in enumerate(starts) if begin - 2.98 < at < end]
        is_lazy = heard[-1] < 25 or announces
        kept = heard[: len(heard) - leaves_out * (is_lazy and len(heard) > 3)]
        tokens, time = [], ZERO
        for number in kept:
            tokens += [
                time,
                97 + number,
                time := ZERO + round((starts[number] + 2.7 - begin) * 50),
            ]
        return [*tokens, *[time] * (announces and kept != heard), END]

    segments = transcribe(samples, answer)
    assert "".join(each.text for each in segments) == "abcdefghijklmnopqrstuvwxyz"
    assert np.allclose([each.end for each in segments], starts + 2.7, atol=0.03)


@pytest.mark.parametrize("sentence_end", [39, 41])
@pytest.mark.parametrize("dip", [0, 0.3])
def test_a_dip_that_is_a_word_away_from_the_timestamp_loses_no_word(sentence_end, dip):
    """Words take half a second each, and the sound dips at 20 and 29 seconds only."""
    samples = np.sin(np.arange(RATE * 40)) / 2
    for pause in (20, 29):
        samples[pause * RATE - RATE // 10 :][: RATE // 5] *= dip

    def answer(begin, end, _):
        last = sentence_end if not begin and end > 25 else round(2 * end)
        words = range(33 + round(2 * begin), 33 + last)
        return [ZERO, *words, ZERO + round((last / 2 - begin) * 50), END]

    text = "".join(each.text for each in transcribe(samples, answer))
    assert text == bytes(range(33, 113)).decode()


def test_a_text_that_goes_in_circles_is_sampled_again():
    def answer(_, __, temperature):
        return (
            [ZERO, *b"ab" * 200] if temperature < 0.3 else [ZERO, *b"ab", ZERO + 9, END]
        )

    (segment,) = transcribe(TONE, answer)
    assert (segment.text, segment.temperature, segment.end) == ("ab", 0.4, 0.18)


@pytest.mark.parametrize(("doubt", "expected"), [(-9, ["a"]), (0, [])])
def test_a_hiss_with_a_click_gives_no_text_if_the_model_has_doubts(
    monkeypatch, doubt, expected
):
    hiss = np.random.default_rng(0).normal(0, 0.003, RATE * 3)
    hiss[RATE : RATE + 50] = 0.5
    original = SpeechRules.__call__

    def doubting(rules, tokens, scores):
        scores[whisper.NO_SPEECH] = scores.max() + doubt if len(tokens) == 1 else 0
        original(rules, tokens, scores)

    monkeypatch.setattr(SpeechRules, "__call__", doubting)
    segments = transcribe(hiss, lambda *_: [ZERO, 97, ZERO + 9, END])
    assert [each.text for each in segments] == expected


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
    features = Listener(Extractor(), (80, 3000)).features(
        np.sin(np.arange(8000) ** 2 / 9000).astype("f")
    )
    found = features[[0, 20, 50, 79, 79], [0, 8, 25, 50, 2999]]
    assert np.allclose(found, [1.11225, 1.43383, 0.4793, 0.4787, -0.45288], atol=1e-4)


def test_agreement_counts_words_whatever_their_case():
    a, b = ({"text_output": texts(t)} for t in ("One, two 日本.", "one too 日本"))
    assert SpeechRecognition.measure.compare(a, b).mean() == 0.75
