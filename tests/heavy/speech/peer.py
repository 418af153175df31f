"""Transcribes a folder of WAV files with transformers or faster-whisper.

It runs in the peer's own environment, and writes the texts to a JSON file by name.
"""

import functools
import json
import sys
import wave
from pathlib import Path

import numpy as np


def with_transformers(source, times_words=False):
    import transformers

    transformers.logging.set_verbosity_error()
    pipeline = transformers.pipeline("automatic-speech-recognition", source)
    options = {"task": "transcribe", "num_beams": 1}

    def transcribe(samples):
        if not times_words:
            return pipeline(samples, return_timestamps=True, generate_kwargs=options)[
                "text"
            ]
        words = pipeline(samples, return_timestamps="word", generate_kwargs=options)
        return [[word["text"], *word["timestamp"]] for word in words["chunks"]]

    return transcribe


def with_faster_whisper(folder):
    """Greedy as ours is, with its voice detector and its other defaults."""
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, "cpu", compute_type="float32")

    def transcribe(samples):
        segments, _ = model.transcribe(samples, beam_size=1, vad_filter=True)
        return "".join(segment.text for segment in segments)

    return transcribe


def read(path):
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return samples.astype(np.float32) / 32768


def main(peer, model, folder, output):
    peers = {
        "transformers": with_transformers,
        "faster-whisper": with_faster_whisper,
        "words": functools.partial(with_transformers, times_words=True),
    }
    transcribe = peers[peer](model)
    texts = {path.name: transcribe(read(path)) for path in Path(folder).glob("*.wav")}
    Path(output).write_text(json.dumps(texts))


if __name__ == "__main__":
    main(*sys.argv[1:])
