"""Takes one audio file through Whisper, a window at a time.

Whisper invents words for silence and noise, and its timestamps run across pauses. So,
as in faster-whisper, a voice detector says where the speech is. Before audio is
skipped, Whisper gets a say too, in case the detector is deaf to it.
"""

import functools
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ...config.hub.whisper import LANGUAGES
from ...core.tensors import Array
from ...generation.spec import SequenceSpec
from .decoding import DecodedWindow, DecodeOptions, Phrase, Whisper, WindowDecoder
from .transcript import Segment, Transcript
from .voice_activity import RATE, SHORTEST_SPEECH, Span, VoiceDetector

if TYPE_CHECKING:
    from .audio import AudioReader

_Result = TypeVar("_Result")
# These are the steps of a `MultiStepTask`, with another type of result.
_Steps = Generator[SequenceSpec | None, list[int], _Result]

# Whisper overrules the detector if its own probability that nobody speaks is below
# this. That is about 0.03 for a sentence, and from 0.2 to 1 for noise and music.
_SURE_OF_SPEECH = 0.1
# faster-whisper's defaults: the shortest stretch without speech that is skipped, and
# how much of it is kept next to the speech.
_SHORTEST_SILENCE = 2 * RATE
_PADDING = RATE * 4 // 10
# Whisper's timestamps may be about this far off.
_TIMESTAMP_ERROR = RATE // 2
# Digital silence, with any dither. One step of 16-bit audio is 3e-5.
_SILENT_RANGE = 2e-4


class Transcriber:
    """Drive `run` as the steps of a `MultiStepTask`.

    Then `transcript` has the result.
    """

    def __init__(
        self,
        model: Whisper,
        detector: VoiceDetector,
        audio: "AudioReader",
        options: DecodeOptions,
    ) -> None:
        self._model = model
        self._detector = detector
        self._audio = audio
        # The first window with speech decides the language of the rest.
        self.options = options
        self.segments: list[Segment] = []

    @property
    def seconds(self) -> float:
        return self._audio.position / RATE

    def transcript(self) -> Transcript:
        code = "en" if self.options.task == "translate" else self.options.language
        return Transcript(self.segments, LANGUAGES.get(code or "", ""), self.seconds)

    def run(self) -> _Steps[None]:
        size = self._model.extractor.window
        while True:
            samples = yield from self._audio.peek(size + 1)
            if not len(samples):
                return
            done = yield from self._advance(samples[:size], len(samples) > size)
            self._audio.skip(done)
            # Silence needs no run of the model, and must still let others pass.
            yield None

    def _advance(self, samples: Array, has_more: bool) -> _Steps[int]:
        """Skips or transcribes the start of a window. Returns how many samples."""
        if _is_silent(samples):
            return len(samples)
        # A stretch that is first probed and then transcribed is encoded only once.
        decoder_for = functools.cache(
            lambda length: WindowDecoder(self._model, self.options, samples[:length])
        )
        speech = self._detector.find_speech(samples)
        if not speech or speech[0].start >= _SHORTEST_SILENCE:
            lead = speech[0].start - _PADDING if speech else len(samples)
            if has_more and not speech:
                # A word may begin at the window's end, too late to be detected.
                lead -= min(_PADDING, lead // 2)
            if _is_silent(samples[:lead]):
                return lead
            _, no_speech = yield from decoder_for(lead).probe()
            if no_speech >= _SURE_OF_SPEECH:
                return lead
            # Whisper's timestamps have to decide alone in this window.
            speech = []
        pause = _last_pause(speech, len(samples))
        cut = len(samples)
        if has_more:
            cut = pause or _quietest_moment(samples)
            speech = [
                Span(start, min(stop, cut)) for start, stop in speech if start < cut
            ]
        window = yield from decoder_for(cut).decode()
        return self._add_segments(window, speech, cut, has_more and not pause)

    def _add_segments(
        self,
        window: DecodedWindow,
        speech: list[Span],
        length: int,
        ends_in_speech: bool,
    ) -> int:
        """Returns how many of the window's `length` samples the new segments cover."""
        phrases, done = _accept(
            window.phrases, speech, length, ends_in_speech, window.is_finished
        )
        if phrases:
            self.options = replace(self.options, language=window.language)
        for phrase in phrases:
            start, stop = _fit_to_speech(phrase.span, speech)
            self.segments.append(
                Segment(
                    seek=round(self.seconds * 100),
                    start=round(self.seconds + min(start, done) / RATE, 2),
                    end=round(self.seconds + min(stop, done) / RATE, 2),
                    text=self._model.vocabulary.decode(phrase.tokens),
                    tokens=phrase.tokens,
                    temperature=window.temperature,
                    avg_logprob=window.avg_logprob,
                    compression_ratio=window.compression_ratio,
                    no_speech_prob=window.no_speech_prob,
                )
            )
        return done


def _is_silent(samples: Array) -> bool:
    return bool(np.ptp(samples) < _SILENT_RANGE)


def _last_pause(speech: list[Span], length: int) -> int | None:
    """Where to end a window so that no word lies in two: in its last good pause."""
    starts = [span.start for span in speech[1:]]
    pauses = [Span(a.stop, b) for a, b in zip(speech, [*starts, length], strict=False)]
    late = [pause for pause in pauses if pause.stop > length // 2 and pause.length]
    if not late:
        return None
    best = max(late, key=lambda pause: (min(pause.length, _PADDING), pause.start))
    return best.stop - min(best.length // 2, _PADDING)


def _quietest_moment(samples: Array) -> int:
    """For a window without a pause: the quietest 0.1 s of its last quarter."""
    frame = RATE // 10
    count = max(len(samples) // 4 // frame, 1)
    ending = samples[len(samples) - count * frame :].reshape(count, frame)
    return (
        len(samples) - (count - int(ending.std(axis=1).argmin())) * frame + frame // 2
    )


def _accept(
    phrases: list[Phrase],
    speech: list[Span],
    length: int,
    ends_in_speech: bool,
    is_finished: bool,
) -> tuple[list[Phrase], int]:
    """The phrases to keep of a window, and the sample at which the next one starts."""
    kept = list(phrases)
    # The window's end, or the text's, may have broken the last phrase off.
    if len(kept) > 1 and (ends_in_speech if is_finished else not kept[-1].is_closed):
        kept.pop()
    # A phrase after all speech is probably invented. The next window decides.
    while speech and len(kept) > 1 and kept[-1].span.start >= speech[-1].stop:
        kept.pop()
    if not kept or kept[-1].span.stop < _TIMESTAMP_ERROR:
        return phrases, length
    end = kept[-1].span.stop
    if speech:
        rest = [s for s in speech if s.length >= SHORTEST_SPEECH and s.stop > end]
        goes_on = any(
            not _covers(Span(0, end), span)
            or (not is_finished and span.stop - end > _TIMESTAMP_ERROR)
            for span in rest
        )
    else:
        goes_on = not is_finished
    if not (goes_on or len(kept) < len(phrases)):
        return kept, length
    return kept, _nearest_pause(end, speech)


def _covers(phrase: Span, speech: Span) -> bool:
    overlap = min(phrase.stop, speech.stop) - max(phrase.start, speech.start)
    return overlap >= min(_TIMESTAMP_ERROR, speech.length // 2)


def _nearest_pause(time: int, speech: list[Span]) -> int:
    for span in speech:
        if span.start < time < span.stop:
            if span.stop - time <= min(_TIMESTAMP_ERROR, time - span.start):
                return span.stop
            if time - span.start <= _TIMESTAMP_ERROR and span is not speech[0]:
                return span.start - RATE // 10
    return time


def _fit_to_speech(phrase: Span, speech: list[Span]) -> Span:
    """Whisper starts a phrase where the last one ended, however long the pause."""
    covered = [span for span in speech if _covers(phrase, span)]
    if not covered:
        return phrase
    start = max(phrase.start, covered[0].start - _PADDING)
    return Span(start, min(phrase.stop, covered[-1].stop + _PADDING))
