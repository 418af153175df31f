"""faster-whisper or transformers' pipeline. For each line of input, it does its work
once, and prints the seconds that this took with the result."""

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


work = {"whisper": whisper, "entities": entities}[sys.argv[1]](*sys.argv[2:])
for line in sys.stdin:
    started = time.perf_counter()
    result = work(*json.loads(line))
    print(json.dumps([time.perf_counter() - started, result]), flush=True)
