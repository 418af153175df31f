"""faster-whisper, Piper or transformers' pipeline.

For each line of input, it does its work once, and prints the seconds that this took
with the result.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable


def whisper(folder: str, kind: str, threads: str) -> Callable[..., object]:
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, "cpu", compute_type=kind, cpu_threads=int(threads))

    def transcribe(path: str, is_long: bool) -> str:
        # Greedy and without its retries, which is its fastest, and as ours decodes.
        segments, _ = model.transcribe(
            path,
            "en",
            beam_size=1,
            temperature=0,
            without_timestamps=not is_long,
            condition_on_previous_text=False,
        )
        return "".join(segment.text for segment in segments)

    return transcribe


def entities(source: str, threads: str) -> Callable[..., object]:
    import torch
    import transformers

    torch.set_num_threads(int(threads))
    pipeline = transformers.pipeline("ner", source, aggregation_strategy="first")

    def find(texts: list[str], batch_size: int) -> int:
        return sum(map(len, pipeline(texts, batch_size=batch_size)))

    return find


def piper(graph: str, _: str) -> Callable[..., object]:
    """By default, its session has all cores."""
    from piper import PiperVoice

    voice = PiperVoice.load(graph)

    def speak(text: str, is_whole: bool) -> float:
        """Returns the minutes of speech, or 1 after only the first sentence."""
        chunks = itertools.islice(voice.synthesize(text), None if is_whole else 1)
        size = sum(len(chunk.audio_int16_bytes) for chunk in chunks)
        return size / (2 * voice.config.sample_rate * 60) if is_whole else 1

    return speak


kind, *arguments = sys.argv[1:]
work = {"whisper": whisper, "entities": entities, "piper": piper}[kind](*arguments)
for line in sys.stdin:
    started = time.perf_counter()
    result = work(*json.loads(line))
    seconds = time.perf_counter() - started
    # Speech has a random length, so its time is that for a minute of it.
    print(
        json.dumps([seconds / result if kind == "piper" else seconds, result]),
        flush=True,
    )
