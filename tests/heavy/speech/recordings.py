"""Recorded human speech with its transcripts, as it is and under hard conditions.

The recordings come from these Debian packages: asterisk-core-sounds-en-wav and
asterisk-core-sounds-en (prompts spoken by Allison Smith), pocketsphinx-testdata (a
LibriVox reading, and playing cards) and asterisk-moh-opsound-wav (music).
"""

import gzip
import io
import re
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

RATE = 16000
PROMPTS = Path("/usr/share/asterisk/sounds/en")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
MUSIC = Path("/usr/share/asterisk/moh")
SPHINX = Path("/usr/share/pocketsphinx/test/data")


class Recording(NamedTuple):
    samples: np.ndarray
    text: str
    # The second at which the speech begins, for the cases that check a cue's time.
    start: float | None = None


def read(path):
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("flt", "mono", RATE)
        frames = [*container.decode(audio=0), None]
        parts = [part for frame in frames for part in resampler.resample(frame)]
    return np.concatenate([part.to_ndarray()[0] for part in parts])


def as_wav(samples, codec="pcm_s16le", rate=RATE):
    file = io.BytesIO()
    with av.open(file, "w", format="wav") as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        values = samples.clip(-1, 1).astype(np.float32)[None]
        frame = av.AudioFrame.from_ndarray(values, "flt", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def prompts():
    """By name. Those with digits or notes are left out, as their words are unclear."""
    found = {}
    for line in gzip.decompress(TRANSCRIPTS.read_bytes()).decode().splitlines():
        name, _, text = line.partition(": ")
        path = PROMPTS / f"{name}.wav"
        if re.fullmatch(r"[A-Za-z ,.'?!-]+", text) and path.exists():
            found[name] = (path, text)
    return found


def readings():
    for table in ("librivox/transcription", "cards/cards.transcription"):
        lines = (SPHINX / table).read_text()
        for text, name in re.findall(r"<s> (.*?) +</s> \((.*)\)", lines):
            yield Recording(read((SPHINX / table).with_name(f"{name}.wav")), text)


def level(samples):
    return float(np.sqrt(np.mean(samples**2)))


def hiss(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def rumble(count, seed=0):
    """Pink noise, as of a room with a fan."""
    spectrum = np.fft.rfft(hiss(count, seed))
    spectrum /= np.sqrt(np.maximum(np.fft.rfftfreq(count, 1 / RATE), 20))
    noise = np.fft.irfft(spectrum, count)
    return noise / level(noise)


def tone(count, hertz):
    return np.sqrt(2) * np.sin(2 * np.pi * hertz * np.arange(count) / RATE)


def clicks(count, seed=0):
    """Keys that are struck about five times a second, in a quiet room."""
    random = np.random.default_rng(seed)
    samples = 0.001 * rumble(count, seed)
    fading = np.exp(-np.arange(400) / 60)
    for start in random.integers(0, count - 400, 5 * count // RATE):
        strength = random.uniform(0.05, 0.3)
        samples[start : start + 400] += strength * fading * random.normal(size=400)
    return samples


def music(count, number=0):
    tracks = sorted(MUSIC.glob("*.wav"))
    samples = np.resize(read(tracks[number % len(tracks)])[20 * RATE :], count)
    return samples / level(samples)


def mixed(recording, noise, decibels):
    """The speech is this much louder than the noise, which has a level of 1."""
    gain = level(recording.samples) * 10 ** (-decibels / 20)
    samples = recording.samples + gain * noise
    return recording._replace(samples=samples / max(1, np.abs(samples).max()))


def trimmed(recording):
    loud = np.flatnonzero(np.abs(recording.samples) > 0.02)
    return recording._replace(samples=recording.samples[loud[0] : loud[-1]])


def joined(recordings, pause_seconds):
    pause = np.zeros(round(pause_seconds * RATE))
    parts = [part for each in recordings for part in (pause, each.samples)]
    text = " ".join(each.text for each in recordings)
    return Recording(np.concatenate(parts[1:]), text)


def delayed(recording, seconds, noise_level):
    speech = trimmed(recording).samples
    samples = np.concatenate([np.zeros(seconds * RATE), speech, np.zeros(3 * RATE)])
    samples += noise_level * rumble(len(samples))
    return Recording(samples, recording.text, seconds)


def without_speech():
    for seconds in (1, 5, 40):
        count = seconds * RATE
        for samples in (
            np.zeros(count),
            0.0005 * hiss(count),
            0.03 * hiss(count),
            0.003 * rumble(count),
            0.05 * rumble(count),
            0.02 * tone(count, 50) + 0.001 * hiss(count),
            clicks(count),
            clicks(count, seed=1),
        ):
            yield Recording(samples, "")


def groups():
    """Lists of recordings, by the condition that they stand for."""
    spoken = {name: Recording(read(p), text) for name, (p, text) in prompts().items()}
    sentences = [each for each in spoken.values() if 8 <= len(each.text.split()) <= 30]
    words = [each for each in spoken.values() if each.text.strip(".").isalpha()]
    read_aloud = list(readings())
    some = [*sentences[::12], *read_aloud[:5]]
    pairs = zip(sentences[1::10], sentences[2::10], strict=False)
    talks = [[*sentences[n::14], *read_aloud[:5]] for n in range(3)]

    def under(noise, decibels):
        return [
            mixed(each, noise(len(each.samples), number), decibels)
            for number, each in enumerate(some)
        ]

    return {
        "clean": [*sentences[::4], *read_aloud],
        "single words, trimmed": list(map(trimmed, [spoken["vm-no"], *words[::8]])),
        "very quiet": [each._replace(samples=each.samples / 100) for each in some],
        "5 dB above hiss": under(hiss, 5),
        "0 dB above room noise": under(rumble, 0),
        "10 dB below a 7 kHz whine": under(lambda count, _: tone(count, 7000), -10),
        "5 dB above music": under(music, 5),
        "two sentences": [joined(pair, 0.6) for pair in pairs],
        "long, without pauses": [joined(list(map(trimmed, t)), 0.05) for t in talks],
        "long, pauses of 1 s": [joined(talk, 1) for talk in talks],
        "long, pauses of 12 s": [joined(talk[-8:], 12) for talk in talks],
        "long, 10 dB above music": [
            mixed(talk, music(len(talk.samples), number), 10)
            for number, talk in enumerate(joined(talk, 3) for talk in talks)
        ],
        "late start": [
            delayed(some[number], seconds, noise_level)
            for number, seconds in enumerate((8, 46, 59))
            for noise_level in (0, 0.003)
        ],
        "no speech": list(without_speech()),
        "music alone": [Recording(0.1 * music(20 * RATE, n), "") for n in range(5)],
    }
