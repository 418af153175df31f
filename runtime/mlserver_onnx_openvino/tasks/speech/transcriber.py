"""Takes one audio file through Whisper, a few windows at a time."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ...config.hub.whisper import LANGUAGES
from ..steps import Steps, alone, side_by_side
from .alignment import split_words
from .decoding import DecodedWindow, DecodeOptions, Phrase, Whisper
from .transcript import NewSegments, Segment, Transcript, Word
from .voice_activity import RATE, SHORTEST_SPEECH, Span, VoiceDetector
from .windows import PADDING, Window, first_window

if TYPE_CHECKING:
    from .audio import AudioReader

# A decoding step is bound by reading the weights, so several windows share their steps.
WINDOWS_AT_ONCE = 4
# Whisper's timestamps may be about this far off.
_TIMESTAMP_ERROR = RATE // 2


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
        self._words: list[Word] = []

    @property
    def seconds(self) -> float:
        return self._audio.position / RATE

    def transcript(self) -> Transcript:
        code = "en" if self.options.task == "translate" else self.options.language
        language = LANGUAGES.get(code or "", "")
        return Transcript(self.segments, language, self.seconds, self._words)

    def run(self, is_streamed: bool = False) -> Steps[None]:
        """A stream's first window is decoded alone, so that its text comes sooner."""
        count = 1 if is_streamed else WINDOWS_AT_ONCE
        while windows := (yield from self._next_windows(count)):
            count = WINDOWS_AT_ONCE
            options = self.options
            if len(windows) > 1 and not options.language:
                language, _ = yield from alone(windows[0].decoder.probe())
                options = replace(options, language=language)
            chains = [window.decoder.decode(options) for window in windows]
            texts = yield from side_by_side(chains)
            for window, text in zip(windows, texts, strict=True):
                known = len(self.segments)
                done = self._add_segments(window, text)
                if window.ends_in_speech:
                    self._audio.skip(done)
                else:
                    yield from self._finish(window, done)
                if is_streamed and self.segments[known:]:
                    yield NewSegments(self.segments[known:])

    def _next_windows(self, count: int) -> Steps[list[Window]]:
        """Only the last of them may end in speech. The reader stays at its start."""
        audio = self._audio
        windows: list[Window] = []
        while len(windows) < count:
            samples = yield from audio.peek(self._model.extractor.window + 1)
            if not len(samples):
                break
            window = yield from first_window(
                self._model, self._detector, audio.position, samples
            )
            if isinstance(window, int):
                audio.skip(window)
            else:
                windows.append(window)
                if window.ends_in_speech:
                    break
                audio.skip(len(window.samples))
            # Silence needs no run of the model, and must still let others pass.
            yield None
        return windows

    def _finish(self, window: Window, done: int) -> Steps[None]:
        """Transcribes the rest of a window whose text has stopped before its end."""
        while done < len(window.samples):
            rest = yield from first_window(
                self._model, self._detector, window.start + done, window.samples[done:]
            )
            if isinstance(rest, int):
                done += rest
            else:
                text = yield from alone(rest.decoder.decode(self.options))
                done += self._add_segments(rest, text)

    def _add_segments(self, window: Window, text: DecodedWindow) -> int:
        """Returns how many of the window's samples the new segments cover."""
        phrases, done = _accept(
            text.phrases,
            window.speech,
            len(window.samples),
            window.ends_in_speech,
            text.is_finished,
        )
        if phrases:
            self.options = replace(self.options, language=text.language)
        offset = window.start / RATE
        for phrase in phrases:
            start, stop = _fit_to_speech(phrase.span, window.speech)
            self.segments.append(
                Segment(
                    seek=round(offset * 100),
                    start=round(offset + min(start, done) / RATE, 2),
                    end=round(offset + min(stop, done) / RATE, 2),
                    text=self._model.vocabulary.decode(phrase.tokens),
                    tokens=phrase.tokens,
                    temperature=text.temperature,
                    avg_logprob=text.avg_logprob,
                    compression_ratio=text.compression_ratio,
                    no_speech_prob=text.no_speech_prob,
                )
            )
            if phrase.token_spans:
                self._add_words(phrase, offset, done)
        return done

    def _add_words(self, phrase: Phrase, offset: float, done: int) -> None:
        """No word lasts into the next window, which starts after `done` samples."""
        options = self.options
        language = "en" if options.task == "translate" else options.language or ""
        first = 0
        bytes_of = self._model.vocabulary.bytes_of
        for text, count in split_words(phrase.tokens, bytes_of, language):
            spans = phrase.token_spans[first : first + count]
            first += count
            start, end = (
                round(offset + min(time, done) / RATE, 2)
                for time in (spans[0].start, spans[-1].stop)
            )
            self._words.append(Word(text, start, end))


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
    start = max(phrase.start, covered[0].start - PADDING)
    return Span(start, min(phrase.stop, covered[-1].stop + PADDING))
