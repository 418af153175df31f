"""Which audio Whisper gets and what is kept of its text, with the real voice detector.

The speech is that of the samples in the package. A function plays Whisper.
"""

import contextlib

import numpy as np
import pytest

from mlserver_onnx_openvino.config.hub.tokenizer import FastVocabulary
from mlserver_onnx_openvino.config.hub.whisper import Extractor
from mlserver_onnx_openvino.generation.layout import CacheLayout
from mlserver_onnx_openvino.generation.sampler import Sampler
from mlserver_onnx_openvino.tasks.samples import sample_audio
from mlserver_onnx_openvino.tasks.speech.audio import AudioReader
from mlserver_onnx_openvino.tasks.speech.decoding import DecodeOptions, Whisper
from mlserver_onnx_openvino.tasks.speech.features import FeatureExtractor
from mlserver_onnx_openvino.tasks.speech.rules import SpeechTokens
from mlserver_onnx_openvino.tasks.speech.transcriber import Transcriber
from mlserver_onnx_openvino.tasks.speech.voice_activity import VoiceDetector
from tests.heavy.speech.recordings import clicks, hiss, level, rumble, tone
from tests.support import whisper
from tests.support.whisper import (
    DE,
    EN,
    END,
    NO_SPEECH,
    RATE,
    TRANSCRIBE,
    ZERO,
    encoded,
)
from tests.tasks.speech.test_audio import samples_of

LAYOUT = CacheLayout((), (), True, (80, 3000), 1500)
TOKENS = SpeechTokens(
    *(END, whisper.START, whisper.PREVIOUS, NO_SPEECH, whisper.NO_TIMES),
    *({"en": EN, "de": DE}, {"transcribe": TRANSCRIBE}, (), (), 50),
)
VOCABULARY = FastVocabulary(whisper.tokenizer())
SENTENCE = samples_of(sample_audio()[0])[: 3 * RATE]


def transcribe(samples, answer, no_speech=0.5, language=lambda start: EN, steps=None):
    """`answer` goes from a window's start, end and temperature to its tokens.

    `steps` collects the number of sequences in each step.
    """
    # This inaudible noise lets us find where in the file a window lies.
    samples = (samples + 1e-6 * hiss(len(samples))).astype("f")
    places = {}

    class Locating(FeatureExtractor):
        def features(self, window):
            values = super().features(window)
            start = samples.tobytes().index(window.tobytes()) // 4
            places[id(values)] = start / RATE, (start + len(window)) / RATE
            return values

    def play(spec):
        start, end = places[id(spec.prompt.encoder_inputs.values)]
        wanted = [language(start), TRANSCRIBE]
        if spec.sampling.max_tokens > 1:
            wanted += answer(start, end, spec.sampling.temperature)
        sampler = Sampler(spec.sampling, spec.prompt.tokens)
        made = []
        for token in wanted[: spec.sampling.max_tokens]:
            logits = np.zeros(ZERO + 1501, "f")
            logits[token] = 60
            if not made:
                logits[NO_SPEECH] = 60 + np.log(no_speech / (1 - no_speech))
            made.append(sampler.choose(logits))
            sampler.append(made[-1])
        assert made[1:] == wanted[1 : len(made)]
        return made

    model = Whisper(
        TOKENS, VOCABULARY, Locating(Extractor(), LAYOUT.features), LAYOUT, 200, 7
    )
    audio = AudioReader(encoded(samples, codec="pcm_f32le"), RATE, 999)
    options = DecodeOptions(None, "transcribe", (), 0)
    transcriber = Transcriber(model, VoiceDetector(), audio, options)
    run = transcriber.run()
    answers = None
    with contextlib.suppress(StopIteration):
        while True:
            specs = run.send(answers)
            answers = specs and [play(spec) for spec in specs]
            if specs and steps is not None:
                steps.append(len(specs))
    return transcriber


def text_of(transcriber):
    return "".join(segment.text for segment in transcriber.segments)


def timestamp(seconds):
    return ZERO + round(seconds * 50)


def one_word(start, end, temperature):
    return [ZERO, ord("a"), timestamp(end - start), END]


def spoken_at(starts, seconds):
    samples = np.zeros(seconds * RATE)
    for start in starts:
        samples[round(start * RATE) :][: len(SENTENCE)] = SENTENCE
    return samples


@pytest.mark.parametrize(
    "samples",
    [
        SENTENCE + 3 * level(SENTENCE) * tone(len(SENTENCE), 7000),
        SENTENCE + 0.56 * level(SENTENCE) * hiss(len(SENTENCE)),
        SENTENCE[RATE // 2 :][: RATE // 4],
        SENTENCE / 500,
    ],
    ids=["under a whine", "5 dB above hiss", "one trimmed word", "very quiet"],
)
def test_speech_is_kept_even_if_whisper_has_doubts(samples):
    assert text_of(transcribe(samples, one_word, no_speech=0.7)) == "a"


@pytest.mark.parametrize(
    "samples",
    [
        np.zeros(40 * RATE),
        0.03 * hiss(5 * RATE),
        0.003 * rumble(40 * RATE),
        0.2 * tone(3 * RATE, 100),
        clicks(5 * RATE),
    ],
    ids=["silence", "hiss", "room noise", "hum", "key clicks"],
)
def test_noise_gives_no_text_and_no_language(samples):
    transcriber = transcribe(samples, one_word, no_speech=0.25)
    assert not transcriber.segments and transcriber.options.language is None
    assert transcriber.seconds == len(samples) / RATE


def test_whisper_overrules_the_detector_if_it_is_sure():
    assert text_of(transcribe(0.03 * hiss(RATE), one_word, no_speech=0.02)) == "a"


@pytest.mark.parametrize("start", [1.5, 8, 29.9, 46])
@pytest.mark.parametrize("noise", [0, 0.003])
def test_a_cue_starts_with_its_speech_which_decides_the_language(start, noise):
    samples = spoken_at([start], 55) + noise * rumble(55 * RATE)

    def language(window_start):
        return DE if start - 2 < window_start < start else EN

    transcriber = transcribe(samples, one_word, language=language)
    (segment,) = transcriber.segments
    assert start - 0.5 < segment.start < start + 0.2 and segment.end < start + 4
    assert transcriber.options.language == "de"


@pytest.mark.parametrize("pause", [0.6, 12])
@pytest.mark.parametrize("leaves_out", [0, 1, 3])
@pytest.mark.parametrize("announces", [False, True])
def test_no_sentence_is_lost_or_doubled(pause, leaves_out, announces):
    """The model writes any sentence that it hears in part, and may end early."""
    starts = 0.2 + np.arange(12) * (3 + pause)

    def answer(begin, end, _):
        heard = [n for n, at in enumerate(starts) if begin - 2.9 < at < end]
        kept = heard[: max(len(heard) - leaves_out, 1)]
        tokens = []
        time = ZERO
        for number in kept:
            closing = timestamp(starts[number] + 2.8 - begin)
            tokens += [time, ord("a") + number, closing]
            time = closing
        if announces and kept != heard:
            tokens.append(time)
        return [*tokens, END]

    transcriber = transcribe(spoken_at(starts, int(starts[-1]) + 4), answer)
    assert text_of(transcriber) == "abcdefghijkl"
    assert np.allclose([each.start for each in transcriber.segments], starts, atol=0.9)


def test_windows_that_end_in_pauses_share_their_steps_and_the_first_language():
    starts = 0.2 + np.arange(6) * 31
    steps = []

    def answer(begin, end, _):
        (number,) = np.flatnonzero((starts >= begin) & (starts < end))
        return [ZERO, ord("a") + number, timestamp(starts[number] + 3 - begin), END]

    def language(start):
        return EN if start else DE

    samples = spoken_at(starts, 160)
    transcriber = transcribe(samples, answer, language=language, steps=steps)
    assert text_of(transcriber) == "abcdef" and transcriber.options.language == "de"
    assert [count for count in steps if count > 1] == [4, 2]


def test_words_after_all_speech_are_not_kept():
    def answer(*_):
        return [ZERO, ord("a"), timestamp(3), timestamp(5), ord("x"), timestamp(7), END]

    samples = spoken_at([0], 9) + 0.003 * rumble(9 * RATE)
    assert text_of(transcribe(samples, answer)) == "a"


def test_a_text_that_goes_in_circles_is_sampled_again():
    def answer(start, end, temperature):
        if temperature < 0.3:
            return [ZERO, *b"ab" * 200]
        return one_word(start, end, temperature)

    (segment,) = transcribe(SENTENCE, answer).segments
    assert (segment.text, segment.temperature) == ("a", 0.4)
