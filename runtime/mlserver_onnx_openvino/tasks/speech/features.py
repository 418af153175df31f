"""From samples to the log-mel spectrogram that Whisper's encoder reads."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...config.hub.whisper import Extractor
from ...core.tensors import Array

_HIGHEST_HERTZ = 8000
# The features keep a range of this many powers of ten below their loudest value.
_RANGE = 8


class FeatureExtractor:
    """`shape` is the bands and frames of the features. Any thread may use it."""

    def __init__(self, config: Extractor, shape: tuple[int, ...]) -> None:
        self.rate = config.sampling_rate
        self._hop = config.hop_length
        self._bands, self._frames = shape
        # How many samples the encoder reads at a time.
        self.window = self._frames * self._hop
        self._taper = np.hanning(config.n_fft + 1)[:-1].astype(np.float32)
        self._filters = _mel_filters(self._bands, config.n_fft, self.rate)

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


def _mel_filters(bands: int, size: int, rate: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1,000 Hz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_HIGHEST_HERTZ / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    low = edges[:-2, None]
    middle = edges[1:-1, None]
    high = edges[2:, None]
    hertz = np.fft.rfftfreq(size, 1 / rate)
    slopes = np.minimum(
        (hertz - low) / (middle - low), (high - hertz) / (high - middle)
    )
    return np.asarray(slopes.clip(0) * 2 / (high - low), np.float32)
