"""Encodes speech into an audio file, a sentence at a time."""

import struct
from typing import Literal

import numpy as np

from ..core.errors import InvalidRequest, install_advice
from ..core.tensors import Array

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
MEDIA_TYPES: dict[AudioFormat, bytes] = {
    "mp3": b"audio/mpeg",
    "opus": b"audio/ogg",
    "aac": b"audio/aac",
    "flac": b"audio/flac",
    "wav": b"audio/wav",
    "pcm": b"audio/pcm",
}
# OpenAI's audio has this rate. For `pcm`, nothing but that convention tells a client.
RATE = 24000
# FFmpeg's container and encoder for each compressed format.
_ENCODERS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
}
_BITS_PER_SECOND = 64000
# By default, FFmpeg would hold back up to a second of Ogg, and 32 KiB of any format.
_AT_ONCE = {"flush_packets": "1", "page_duration": "100000"}
# The length of a WAV file that is streamed is not known at its start.
_UNKNOWN_BYTES = 0xFFFFFFFF
_WAV_HEADER = struct.pack(
    "<4sI8sIHHIIHH4sI",
    *(b"RIFF", _UNKNOWN_BYTES, b"WAVEfmt "),
    *(16, 1, 1, RATE, 2 * RATE, 2, 16),
    *(b"data", _UNKNOWN_BYTES),
)


class _Sink:
    """A file in which FFmpeg cannot seek, so that it never changes what was sent."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        self.parts.append(bytes(data))


class AudioWriter:
    """Writes one file of one channel. Each method returns the bytes that are new."""

    def __init__(self, audio_format: AudioFormat) -> None:
        try:
            import av
            import soxr
        except ModuleNotFoundError:
            raise InvalidRequest(
                f"for audio files, {install_advice('audio')}"
            ) from None
        self._av = av
        self._soxr = soxr
        self._sink = _Sink()
        self._container = None
        if audio_format == "wav":
            self._sink.write(_WAV_HEADER)
        elif audio_format in _ENCODERS:
            container, encoder = _ENCODERS[audio_format]
            self._container = av.open(self._sink, "w", container, _AT_ONCE)
            stream = self._container.add_stream(encoder, RATE, layout="mono")
            assert isinstance(stream, av.AudioStream)
            self._stream = stream
            self._stream.bit_rate = _BITS_PER_SECOND

    def add(self, samples: Array, rate: int) -> bytes:
        """Sentences start and end in silence, so each is resampled by itself."""
        resampled = self._soxr.resample(samples.astype(np.float32), rate, RATE)
        levels = resampled.clip(-32768, 32767).astype("<i2")
        if self._container is None:
            self._sink.write(levels.tobytes())
        elif levels.size:
            frame = self._av.AudioFrame.from_ndarray(levels[None], "s16", "mono")
            frame.sample_rate = RATE
            self._container.mux(self._stream.encode(frame))
        return self._take()

    def finish(self) -> bytes:
        if self._container is not None:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        return self._take()

    def _take(self) -> bytes:
        data = b"".join(self._sink.parts)
        self._sink.parts.clear()
        return data
