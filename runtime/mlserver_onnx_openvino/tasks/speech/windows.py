"""Cuts audio into the windows that Whisper reads, and skips what has no speech.

Whisper invents words for silence and noise, and its timestamps run across pauses. So,
as in faster-whisper, a voice detector says where the speech is. Before audio is
skipped, Whisper gets a say too, in case the detector is deaf to it.
"""

import functools
from typing import NamedTuple

import numpy as np

from ...core.tensors import Array
from ..steps import Steps, alone
from .decoding import Whisper, WindowDecoder
from .voice_activity import RATE, Span, VoiceDetector

# Whisper overrules the detector if its own probability that nobody speaks is below
# this. That is about 0.03 for a sentence, and from 0.2 to 1 for noise and music.
_SURE_OF_SPEECH = 0.1
# faster-whisper's defaults: the shortest stretch without speech that is skipped, and
# how much of it is kept next to the speech.
_SHORTEST_SILENCE = 2 * RATE
PADDING = RATE * 4 // 10
# Digital silence, with any dither. One step of 16-bit audio is 3e-5.
_SILENT_RANGE = 2e-4


class Window(NamedTuple):
    # The number of the file's samples before it.
    start: int
    samples: Array
    # This is empty if Whisper has overruled the detector.
    speech: list[Span]
    # It found no pause to end in, so its text decides where the next one starts.
    ends_in_speech: bool
    decoder: WindowDecoder


def first_window(
    model: Whisper, detector: VoiceDetector, start: int, samples: Array
) -> Steps[Window | int]:
    """Returns the window that the samples begin with, or how many of them to skip.

    If the audio goes on, `samples` must be longer than a window.
    """
    has_more = len(samples) > model.extractor.window
    samples = samples[: model.extractor.window]
    if _is_silent(samples):
        return len(samples)
    # A stretch that is first probed and then transcribed is encoded only once.
    decoder_for = functools.cache(lambda length: WindowDecoder(model, samples[:length]))
    speech = detector.find_speech(samples)
    if not speech or speech[0].start >= _SHORTEST_SILENCE:
        lead = speech[0].start - PADDING if speech else len(samples)
        if has_more and not speech:
            # A word may begin at the window's end, too late to be detected.
            lead -= min(PADDING, lead // 2)
        if _is_silent(samples[:lead]):
            return lead
        _, no_speech = yield from alone(decoder_for(lead).probe())
        if no_speech >= _SURE_OF_SPEECH:
            return lead
        # Whisper's timestamps have to decide alone in this window.
        speech = []
    pause = _last_pause(speech, len(samples))
    cut = len(samples)
    if has_more:
        cut = pause or _quietest_moment(samples)
        speech = [Span(s.start, min(s.stop, cut)) for s in speech if s.start < cut]
    ends_in_speech = has_more and not pause
    return Window(start, samples[:cut], speech, ends_in_speech, decoder_for(cut))


def _is_silent(samples: Array) -> bool:
    return bool(np.ptp(samples) < _SILENT_RANGE)


def _last_pause(speech: list[Span], length: int) -> int | None:
    """Where to end a window so that no word lies in two: in its last good pause."""
    starts = [span.start for span in speech[1:]]
    pauses = [Span(a.stop, b) for a, b in zip(speech, [*starts, length], strict=False)]
    late = [pause for pause in pauses if pause.stop > length // 2 and pause.length]
    if not late:
        return None
    best = max(late, key=lambda pause: (min(pause.length, PADDING), pause.start))
    return best.stop - min(best.length // 2, PADDING)


def _quietest_moment(samples: Array) -> int:
    """For a window without a pause: the quietest 0.1 s of its last quarter."""
    frame = RATE // 10
    count = max(len(samples) // 4 // frame, 1)
    ending = samples[len(samples) - count * frame :].reshape(count, frame)
    return (
        len(samples) - (count - int(ending.std(axis=1).argmin())) * frame + frame // 2
    )
