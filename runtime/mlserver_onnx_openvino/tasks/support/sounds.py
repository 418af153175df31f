"""A sound file as the samples of one channel, decoded a stretch at a time."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from np_gzip_core.errors import FormatError

from ...core.errors import InvalidRequest
from ...core.media import file_bytes
from ...core.tensors import Array

# FFmpeg also knows playlists, which would have it open other files and addresses.
_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,matroska,mov",
    "protocol_whitelist": "none",
}
_EXPECTED = "expected a WAV, FLAC, MP3, Ogg, WebM or M4A file, as bytes or base64"
# Below this, there is no speech to hear, and one packet could become hours of samples.
_LOWEST_RATE = 1000


class Sound:
    """`data` is the file, its base64, or a data URL. One thread at a time may use it.

    The constructor refuses a sound that is too long, from its packets alone.
    """

    def __init__(self, data: bytes, rate: int, max_seconds: float) -> None:
        # A file may start in a way that only FFmpeg can tell from text.
        with contextlib.suppress(FormatError):
            data = file_bytes(data)
        self._data, self._rate, self._max_seconds = data, rate, max_seconds
        with self._opened() as (container, stream):
            seconds = 0.0
            for packet in container.demux(stream):
                seconds += float((packet.duration or 0) * (packet.time_base or 0))
                self._require_short(seconds)
        self._chunks, self._rest = self._decode(), np.zeros(0, np.float32)
        # How many samples came before those that `peek` gives.
        self.position = 0

    def peek(self, count: int) -> Array:
        """The next samples. Fewer come only at the end."""
        parts, size = [self._rest], len(self._rest)
        while size < count and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        self._rest = np.concatenate(parts)
        self._require_short((self.position + size) / self._rate)
        if not np.isfinite(self._rest).all():
            raise InvalidRequest("the sound holds NaN or infinity")
        return self._rest[:count]

    def skip(self, count: int) -> None:
        self._rest, self.position = self._rest[count:], self.position + count

    def _require_short(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise InvalidRequest(
                f"the sound is over the limit of {self._max_seconds:g} seconds (the "
                "pipeline's max_seconds): send it in parts"
            )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            # A title that is not UTF-8 says nothing about the sound.
            container = av.open(
                io.BytesIO(self._data), "r", options=_OPTIONS, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError, ValueError):
            raise InvalidRequest(_EXPECTED) from None
        try:
            with container:
                if not container.streams.audio:
                    raise InvalidRequest("the file has no sound")
                yield container, container.streams.audio[0]
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InvalidRequest(
                "the sound is broken", f"because of: {error}"
            ) from None

    def _decode(self) -> Iterator[Array]:
        def mixed(frames: list[Any]) -> Iterator[Array]:
            # FFmpeg's own mix of two equal channels is louder than either.
            for each in frames:
                yield each.to_ndarray().reshape(each.samples, -1).mean(1)

        with self._opened() as (container, stream):
            resampler = av.AudioResampler("flt", rate=self._rate)
            for frame in container.decode(stream):
                if frame.sample_rate < _LOWEST_RATE:
                    raise InvalidRequest(
                        f"expected at least {_LOWEST_RATE} samples a second, got "
                        f"{frame.sample_rate}"
                    )
                frame.pts = None
                yield from mixed(resampler.resample(frame))
            yield from mixed(resampler.resample(None))
