"""Finds the stretches of audio in which someone speaks, with Silero VAD.

The model is `silero_vad_16k_sequence.onnx` of Silero's package silero-vad 6.3,
unchanged. Its licence lies beside it. The thresholds are that package's defaults.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...core.tensors import Array
from ...engine.sessions import SessionConfig, open_cpu

RATE = 16000
# With the suffix .onnx, a server would take it for a user's misplaced model.
_MODEL = Path(__file__).with_name("silero_vad") / "silero_vad_16k_sequence.protobuf"
# The model scores frames of this many samples, each with some samples before it.
_FRAME = 512
_CONTEXT = 64
_STATE_SHAPE = (1, 1, 128)
# Speech starts at the first probability, and goes on until it is below the second.
_START_PROBABILITY = 0.5
_END_PROBABILITY = 0.35
_SHORTEST_PAUSE = RATE // 10
SHORTEST_SPEECH = RATE // 4
# The model misses words that are much quieter than this, which Whisper still hears.
_MIN_PEAK = 0.01


class Span(NamedTuple):
    """The first sample of a stretch, and the one after its last."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class VoiceDetector:
    """Any thread may use it. It keeps nothing from one call to the next."""

    def __init__(self) -> None:
        self._session = open_cpu(_MODEL, SessionConfig(), threads=1)

    def find_speech(self, samples: Array) -> list[Span]:
        """The stretches of speech in order, with a pause between each two."""
        spans: list[Span] = []
        is_speaking = False
        for frame, probability in enumerate(self._probabilities(samples).tolist()):
            threshold = _END_PROBABILITY if is_speaking else _START_PROBABILITY
            is_speaking = probability >= threshold
            if not is_speaking:
                continue
            start = frame * _FRAME
            stop = min(start + _FRAME, len(samples))
            if spans and start - spans[-1].stop < _SHORTEST_PAUSE:
                start = spans.pop().start
            spans.append(Span(start, stop))
        # The model takes the abrupt start of a hum for a syllable.
        if spans and spans[0].start == 0 and spans[0].length < SHORTEST_SPEECH:
            next_start = spans[1].start if len(spans) > 1 else len(samples)
            if next_start > 3 * SHORTEST_SPEECH:
                del spans[0]
        return spans

    def _probabilities(self, samples: Array) -> Array:
        padded = np.pad(samples, (_CONTEXT, -len(samples) % _FRAME))
        if 0 < (peak := np.abs(padded).max()) < _MIN_PEAK:
            padded *= _MIN_PEAK / peak
        frames = sliding_window_view(padded, _CONTEXT + _FRAME)[::_FRAME]
        state = np.zeros(_STATE_SHAPE, np.float32)
        inputs = {"input": np.ascontiguousarray(frames), "h": state, "c": state}
        return self._session.run(inputs)["speech_probs"].ravel()
