"""From samples to Whisper's features, and where a sound pauses or holds no speech."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...config.hub.whisper import Extractor
from ...core.tensors import Array

_HIGHEST_HERTZ = 8000
# The features keep this many powers of ten below their loudest.
_RANGE = 8
# Loudness is measured over this long, which is more than the stop before a consonant.
_FRAME_SECONDS = 0.1
# A pause is at most this loud, as a share of its window's loudness.
_PAUSE_LOUDNESS = 0.03
# The least step of 16-bit sound is about a third of this.
_SILENT_PEAK = 1e-4
# The loudest frames of speech are more than this many times as loud as its pauses.
_LEAST_CONTRAST, _FRAMES_AROUND_A_CLICK = 1.5, 10


class Listener:
    """`shape` is the bands and frames of the features. Any thread may use it."""

    def __init__(self, extractor: Extractor, shape: tuple[int, ...]) -> None:
        self.rate, self._hop = extractor.sampling_rate, extractor.hop_length
        self._bands, self._frames = shape
        # How many samples the encoder hears at a time.
        self.window = self._frames * self._hop
        self._taper = np.hanning(extractor.n_fft + 1)[:-1].astype(np.float32)
        self._filters = _mel_filters(self._bands, extractor.n_fft, self.rate)
        self._frame = round(self.rate * _FRAME_SECONDS)

    def features(self, samples: Array) -> Array:
        """The log-mel spectrogram of a window, which is filled up with silence."""
        size = len(self._taper)
        whole = np.pad(samples, (0, self.window - len(samples)))
        frames = sliding_window_view(np.pad(whole, size // 2, "reflect"), size)
        count = min((len(samples) + size) // self._hop + 1, self._frames)
        spectrum = np.fft.rfft(frames[:: self._hop][:count] * self._taper)
        power = np.zeros((self._bands, self._frames), np.float32)
        power[:, :count] = self._filters @ (spectrum.real**2 + spectrum.imag**2).T
        levels = np.log10(np.maximum(power, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - _RANGE) + 4) / 4)

    def pause(self, samples: Array, start: int, stop: int) -> int:
        """The middle of the quietest two frames between these samples."""
        start, width = max(start, 0), 2 * self._frame
        energy = np.square(np.diff(samples[start:stop]), dtype=np.float64).cumsum()
        if len(energy) <= width:
            return (start + min(stop, len(samples))) // 2
        sums = energy[width:] - energy[:-width]
        # Of equally quiet places the last is best, as it takes the fewest windows.
        return start + len(sums) - 1 - int(sums[::-1].argmin()) + self._frame

    def pauses_at(self, samples: Array, place: int) -> bool:
        return self.is_quiet(samples, max(place - self._frame, 0), place + self._frame)

    def is_quiet(self, samples: Array, start: int, stop: int) -> bool:
        part = samples[start:stop]
        return not part.size or bool(part.std() < _PAUSE_LOUDNESS * samples.std())

    def is_silent(self, samples: Array) -> bool:
        return not samples.size or bool(np.ptp(samples) < 2 * _SILENT_PEAK)

    def is_steady(self, samples: Array) -> bool:
        """Whether it is as loud all through, like a hum or a hiss and unlike speech."""
        # The differences leave out a rumble, whose loudness wanders.
        changes = np.diff(samples)
        frames = changes[: len(changes) // self._frame * self._frame]
        if not frames.size:
            return False
        loudness = np.sort(frames.reshape(-1, self._frame).std(1))
        # A click fills one frame or two, and the shortest word more.
        loudest = loudness[-3 if len(loudness) >= _FRAMES_AROUND_A_CLICK else -1]
        return bool(loudest <= _LEAST_CONTRAST * np.median(loudness))


def _mel_filters(bands: int, size: int, rate: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1,000 Hz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_HIGHEST_HERTZ / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.fft.rfftfreq(size, 1 / rate)
    slopes = np.minimum(
        (hertz - low) / (middle - low), (high - hertz) / (high - middle)
    )
    return np.asarray(slopes.clip(0) * 2 / (high - low), np.float32)
