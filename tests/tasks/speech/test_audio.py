"""From audio files, as people really save them, to samples."""

import base64
import contextlib
import gc
import io
import tracemalloc
import wave

import av
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.tasks.speech.audio import AudioReader
from tests.support.whisper import LOW, RATE, encoded, syllables, with_tracks

TONE = syllables(LOW)


def result_of(turns):
    try:
        while True:
            next(turns)
    except StopIteration as end:
        return end.value


def samples_of(data, max_seconds=100):
    reader = AudioReader(data, RATE, max_seconds)
    list(reader.check())
    return result_of(reader.peek(10**9))


def as_wav(channels, rate=RATE):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(channels), 2, rate, 0, "NONE", ""))
        writer.writeframes((np.array(channels).T * 32767).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s16le", 8000, "mono"),
        ("wav", "pcm_u8", 11025, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_s24le", 48000, "mono"),
        ("wav", "pcm_f32le", 96000, "7.1"),
        ("ipod", "aac", 48000, "7.1"),
        ("flac", "flac", 44100, "stereo"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ogg", "libopus", 48000, "stereo"),
        ("webm", "libopus", 48000, "mono"),
        ("ipod", "aac", 22050, "mono"),
    ],
    ids=str,
)
def test_every_format_gives_the_same_sound(form):
    found = samples_of(encoded(TONE, *form))
    assert 0 <= len(found) - len(TONE) < RATE / 10
    # An encoder may put some silence first.
    delay = np.correlate(found, TONE, "valid").argmax()
    assert np.corrcoef(found[delay:][: len(TONE)], TONE)[0, 1] > 0.99


def test_base64_and_equal_channels_change_nothing():
    mono = encoded(TONE)
    start = mono.index(b"data") + 8
    pairs = np.frombuffer(mono[start:], "<i2").repeat(2).tobytes()
    with wave.open(stereo := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(pairs)
    for other in (
        stereo.getvalue(),
        b"data:audio/wav;base64," + base64.b64encode(mono),
    ):
        assert np.array_equal(samples_of(other), samples_of(mono))


def test_a_playlist_opens_no_other_file(tmp_path):
    (path := tmp_path / "private.wav").write_bytes(encoded(TONE))
    for text in (
        f"ffconcat version 1.0\nfile {path}\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST",
    ):
        with pytest.raises(InvalidRequest, match="expected a WAV, FLAC"):
            samples_of(text.encode())


FILES = [
    encoded(TONE[:4000], *form)
    for form in [(), ("flac", "flac"), ("ogg", "libopus"), ("ipod", "aac")]
]


@given(
    st.sampled_from(FILES),
    st.integers(0, 400),
    st.binary(max_size=4),
    st.integers(0, 9000),
)
def test_a_damaged_file_gives_samples_or_a_400(data, at, patch, length):
    with contextlib.suppress(InvalidRequest):
        found = samples_of((data[:at] + patch + data[at + len(patch) :])[:length])
        assert found.dtype == np.float32 and np.isfinite(found).all()


def test_long_audio_is_refused_undecoded_or_read_in_bounded_memory():
    data = encoded(np.zeros(RATE * 600, "f"), "flac", "flac")
    with pytest.raises(InvalidRequest, match="over the limit of 599 seconds"):
        list(AudioReader(data, RATE, 599).check())
    reader = AudioReader(data, RATE, 601)
    tracemalloc.start()
    while count := len(result_of(reader.peek(RATE * 30))):
        reader.skip(count)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reader.position == RATE * 600 and peak < 10e6


@pytest.mark.parametrize("gains", [(1, -1), (-0.9, 1), (0, 1), (1, 1, -1, -1)])
def test_no_channel_cancels_another(gains):
    found = samples_of(as_wav([TONE * gain for gain in gains]))
    assert np.allclose(np.abs(found), np.abs(TONE) * np.abs(gains).mean(), atol=1e-3)


def test_of_several_tracks_the_default_one_is_read():
    assert np.allclose(samples_of(with_tracks([TONE * 0, TONE], 1)), TONE, atol=1e-3)
    with pytest.raises(InvalidRequest, match="2 audio tracks, and no single one is"):
        samples_of(with_tracks([TONE, TONE], None))


def test_the_audio_of_a_video_is_read():
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        video = container.add_stream("mpeg4", rate=1)
        audio = container.add_stream("aac", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[None].astype("f"), "flt", "mono")
        frame.sample_rate = RATE
        picture = av.VideoFrame(video.width, video.height, "yuv420p")
        container.mux([*video.encode(picture), *video.encode(None)])
        container.mux([*audio.encode(frame), *audio.encode(None)])
    assert 0 <= len(samples_of(file.getvalue())) - len(TONE) < RATE / 5


MP3 = encoded(TONE, "mp3", "libmp3lame", 44100, "stereo")
OPUS = encoded(TONE, "ogg", "libopus", 48000)


JUNK = b"stray bytes" * 50
JOINED = {
    "twice": [MP3, MP3],
    "other rates": [MP3, encoded(TONE, "mp3", "libmp3lame", 22050, "mono"), MP3],
    "zeros": [MP3, bytes(5000)],
    "junk": [MP3, JUNK],
    "junk between": [MP3, JUNK, MP3],
    "chained Ogg": [OPUS, OPUS],
}


@pytest.mark.parametrize("parts", JOINED.values(), ids=JOINED)
def test_joined_files_are_read_whole(parts):
    alone = [samples_of(part) for part in parts if part not in (JUNK, bytes(5000))]
    wanted = np.concatenate(alone)
    joined = samples_of(b"".join(parts))
    assert np.square(joined).sum() == pytest.approx(np.square(wanted).sum(), rel=0.1)
    assert len(joined) == pytest.approx(len(wanted), rel=0.1)


def test_an_absurd_rate_is_refused():
    with pytest.raises(InvalidRequest, match="samples a second, got 10000019"):
        samples_of(as_wav([TONE], 10_000_019))


def test_no_memory_waits_for_the_garbage_collector():
    files = [MP3, as_wav([TONE], 383_987)]

    def memory_after(rounds):
        for data in files * rounds:
            samples_of(data)
        return psutil.Process().memory_info().rss

    gc.disable()
    try:
        before = memory_after(10)
        assert memory_after(100) - before < 10e6
    finally:
        gc.enable()
