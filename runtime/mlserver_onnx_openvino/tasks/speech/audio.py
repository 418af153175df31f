"""Decodes an audio file into the samples of one channel, a little at a time."""

import contextlib
import io
from collections.abc import Generator, Iterator
from typing import Any

import av
import numpy as np
import soxr

from np_gzip_core.errors import FormatError

from ...core.errors import InvalidRequest
from ...core.tensors import Array
from ..support.media import file_bytes

_OPTIONS = {
    # FFmpeg also knows playlists, which would have it open other files and addresses.
    "format_whitelist": "wav,flac,mp3,ogg,matroska,mov",
    "protocol_whitelist": "none",
    # To describe a file, FFmpeg would decode an image of any size in it.
    "max_pixels": "1",
}
_EXPECTED = "expected a WAV, FLAC, MP3, Ogg, WebM or M4A file, as bytes or base64"
_MIN_RATE = 1000
_MAX_RATE = 384_000
_MAX_CHANNELS = 64
# The most samples, of all channels together, that one packet may decode to.
_LARGEST_FRAME = 1 << 20
# Other requests get a turn after this many packets.
_PACKETS_PER_TURN = 2000
# Frames are mixed and resampled in blocks of about this many samples a channel.
_BLOCK_SAMPLES = 1 << 15
# Two channels that correlate less than this are taken to have opposite polarity.
_OPPOSITE_CORRELATION = -0.5
_NO_SAMPLES = np.zeros(0, np.float32)


class AudioReader:
    """Reads one audio file, for one thread at a time.

    `data` is the file, its base64, or a data URL. A small file can hold hours of audio
    or millions of packets. So `check` and `peek` are generators, which yield whenever
    other requests should get a turn.
    """

    def __init__(self, data: bytes, rate: int, max_seconds: float) -> None:
        # A file may start in a way that only FFmpeg can tell from text.
        with contextlib.suppress(FormatError):
            data = file_bytes(data)
        self._data = data
        self._rate = rate
        self._max_seconds = max_seconds
        self._chunks: Iterator[Array | None] | None = None
        self._buffer = _NO_SAMPLES
        # How many samples came before those that `peek` returns.
        self.position = 0
        self._track_count = 0

    def check(self) -> Iterator[None]:
        """Refuses a file that is past a limit, without decoding it."""
        with _open_track(self._data) as (container, track):
            self._track_count = len(container.streams.audio)
            seconds = 0.0
            for number, packet in enumerate(container.demux(track)):
                seconds += float((packet.duration or 0) * (packet.time_base or 0))
                _check_duration(seconds, self._max_seconds)
                if number % _PACKETS_PER_TURN == 0:
                    yield

    def peek(self, count: int) -> Generator[None, Any, Array]:
        """Returns the next `count` samples, or fewer at the end of the file."""
        if self._chunks is None:
            self._chunks = _decode(self._data, self._rate)
        parts = [self._buffer]
        size = len(self._buffer)
        while size < count:
            try:
                chunk = next(self._chunks)
            except StopIteration:
                break
            if chunk is None:
                yield
                continue
            parts.append(chunk)
            size += len(chunk)
            _check_duration((self.position + size) / self._rate, self._max_seconds)
        self._buffer = np.concatenate(parts)
        return self._buffer[:count]

    def skip(self, count: int) -> None:
        self._buffer = self._buffer[count:]
        self.position += count

    def refuse_other_tracks(self) -> None:
        """Call this if the track had no speech: another one may have been meant."""
        if self._track_count > 1:
            raise _several_tracks(self._track_count, "its default one has no speech")


@contextlib.contextmanager
def _open_track(data: bytes) -> Iterator[tuple[Any, Any]]:
    """Yields the container, and the audio stream that a player would play."""
    try:
        # A title that is not UTF-8 says nothing about the audio.
        container = av.open(
            io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequest(_EXPECTED) from None
    try:
        with container:
            track = _default_track(container.streams.audio)
            if track.codec_context is None:
                raise InvalidRequest("FFmpeg has no decoder for the file's audio")
            _check_format(track.sample_rate, track.channels)
            track.codec_context.options = {"max_samples": str(_LARGEST_FRAME)}
            yield container, track
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest("the audio is broken", f"because of: {cause}") from None


def _default_track(tracks: Any) -> Any:
    if not tracks:
        raise InvalidRequest("the file has no audio")
    if len(tracks) == 1:
        return tracks[0]
    defaults = [t for t in tracks if t.disposition & av.stream.Disposition.default]
    if len(defaults) != 1:
        raise _several_tracks(len(tracks), "no single one is its default")
    return defaults[0]


def _several_tracks(count: int, problem: str) -> InvalidRequest:
    return InvalidRequest(
        f"the file has {count} audio tracks, and {problem}. Send one of them: "
        "`ffmpeg -i FILE -map 0:a:1 track.flac` takes the second"
    )


def _check_format(rate: int, channels: int) -> None:
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise InvalidRequest(
            f"expected {_MIN_RATE} to {_MAX_RATE} samples a second, got {rate}"
        )
    if channels > _MAX_CHANNELS:
        raise InvalidRequest(
            f"expected at most {_MAX_CHANNELS} channels, got {channels}"
        )


def _check_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InvalidRequest(
            f"the audio is over the limit of {max_seconds:g} seconds (the pipeline's "
            "max_seconds): send it in parts"
        )


def _decode(data: bytes, rate: int) -> Iterator[Array | None]:
    """Yields chunks of samples at `rate`, and None for each turn."""
    converter = None
    with _open_track(data) as (container, track):
        for number, packet in enumerate(container.demux(track), 1):
            for frame in _frames_of(packet, container.format.name):
                # Files that were joined end to end may differ in rate or channels.
                if converter and not converter.takes(frame):
                    yield converter.flush(is_last=True)
                    yield None
                    converter = None
                converter = converter or _Converter(frame, rate)
                if converter.add(frame) >= _BLOCK_SAMPLES:
                    yield converter.flush(is_last=False)
            if number % _PACKETS_PER_TURN == 0:
                yield None
    if converter:
        yield converter.flush(is_last=True)


def _frames_of(packet: Any, container_format: str) -> list[Any]:
    try:
        return list(packet.decode())
    except av.InvalidDataError:
        # An MP3 file has no container, and players skip whatever lies between or
        # after its frames. In any other format, a bad packet is lost audio.
        if container_format == "mp3":
            return []
        raise


class _Converter:
    """Mixes and resamples frames that have the format of the first.

    PyAV's resampler would do too, but it is a reference cycle that holds megabytes
    until Python's next full collection.
    """

    def __init__(self, first: Any, rate: int) -> None:
        self._channels = first.layout.nb_channels
        _check_format(first.sample_rate, self._channels)
        self._format = _format_of(first)
        self._resampler = None
        if first.sample_rate != rate:
            self._resampler = soxr.ResampleStream(first.sample_rate, rate, 1)
        self._pending: list[Array] = []
        self._pending_samples = 0

    def takes(self, frame: Any) -> bool:
        return _format_of(frame) == self._format

    def add(self, frame: Any) -> int:
        """Returns how many samples wait for `flush`."""
        values: Array = frame.to_ndarray()
        if not frame.format.is_planar:
            values = values.reshape(-1, self._channels).T
        self._pending.append(values)
        self._pending_samples += values.shape[1]
        return int(self._pending_samples)

    def flush(self, is_last: bool) -> Array:
        samples = _NO_SAMPLES
        if self._pending:
            samples = _downmix(_as_floats(np.concatenate(self._pending, axis=1)))
        self._pending = []
        self._pending_samples = 0
        if self._resampler is None:
            return samples
        return np.asarray(self._resampler.resample_chunk(samples, is_last))


def _format_of(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _as_floats(values: Array) -> Array:
    """Full scale becomes 1."""
    if values.dtype.kind == "f":
        if not np.abs(values).max(initial=0) < 2**31:
            raise InvalidRequest("the audio holds NaN, infinity or values beyond 2^31")
        return values.astype(np.float32, copy=False)
    full_scale = 2 ** (8 * values.itemsize - 1)
    centre = 1 if values.dtype.kind == "u" else 0
    return np.asarray(values.astype(np.float32) / full_scale - centre)


def _downmix(channels: Array) -> Array:
    """The mean of the rows. One that would cancel the loudest is inverted first."""
    if len(channels) == 1:
        return np.ascontiguousarray(channels[0])
    centred = channels - channels.mean(axis=1, keepdims=True)
    levels = np.linalg.norm(centred, axis=1)
    loudest = levels.argmax()
    products = centred @ centred[loudest]
    is_opposite = products < _OPPOSITE_CORRELATION * levels * levels[loudest]
    signs = np.where(is_opposite, -1, 1).astype(np.float32)
    return np.asarray(signs @ channels / len(channels))
