"""Whisper beside faster-whisper, a voice beside Piper, entities beside transformers."""

import argparse
import contextlib
import difflib
import functools
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mlserver_onnx_openvino.core.resources import available_cpus
from tests.support import exports, speech
from tests.support.server import Server

from .bulk_text import sentences
from .servers import PEERS, with_defaults

NER = "dslim/bert-base-NER"
FLOORS = {"whisper": 1.5, "words": 1 / 1.15, "voice": 1.0, "entities": 2.0}
# By the number of callers, the least speed as a multiple of that of `--before`.
FLOORS_OVER_BEFORE = {1: 1.4, 8: 0.97}
TEXTS = 64
CALLERS = 8
PCM_BYTES_A_MINUTE = 2 * 24000 * 60
# Does its work once. Returns the seconds that this took, and the result.
Timed = Callable[..., tuple[float, Any]]


@contextlib.contextmanager
def peer(environment: Path, *arguments: object) -> Iterator[Timed]:
    command = [
        environment / "bin/python",
        PEERS / "task_worker.py",
        *arguments,
        available_cpus(),
    ]
    streams = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(
        list(map(str, command)), text=True, stderr=subprocess.DEVNULL, **streams
    ) as worker:

        def ask(*given: object) -> tuple[float, Any]:
            print(json.dumps(given), file=worker.stdin, flush=True)
            return tuple(json.loads(worker.stdout.readline()))

        yield ask


@contextlib.contextmanager
def served(folder: Path, checkout: Path | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as root:
        Path(root, "m").symlink_to(folder)
        with with_defaults(Path(root), checkout) as server:
            yield server.wait(seconds=600)


def timed(work: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def compare(
    title: str, ours: Timed, theirs: list[Timed], rounds: int
) -> tuple[float, Any, Any]:
    """The peer's fastest way counts. Returns the ratio and both results."""
    results = [work()[1] for work in (ours, *theirs)]
    found = [(ours()[0], min(work()[0] for work in theirs)) for _ in range(rounds)]
    own, other = map(statistics.median, zip(*found, strict=True))
    ratio = statistics.median(b / a for a, b in found)
    print(f"| {title} | {own:.2f} | {other:.2f} | {ratio:.2f}x |", flush=True)
    return ratio, *results[:2]


def transcribe(server: Server, path: Path, **fields: str) -> str:
    fields |= {"model": "m", "language": "en"}
    files = {"file": path.read_bytes()}
    reply = server.post("/v1/audio/transcriptions", data=fields, files=files)
    return reply.json()["text"]


def whisper(size: str, options: argparse.Namespace) -> Iterator[str]:
    name = f"whisper-{size}"
    sounds = speech.spoken(options.timm, exports.SPEECH)
    given = exports.whisper(options.export, f"openai/{name}")
    theirs = exports.for_ctranslate2(options.export, f"openai/{name}")
    with_words = functools.partial(
        transcribe, response_format="verbose_json", timestamp_granularities="word"
    )
    for folder, kind in ((given, "float32"), (exports.in_int8(given), "int8")):
        with (
            served(folder) as server,
            peer(options.whisper, "whisper", theirs, kind) as ask,
        ):
            for sound, truth in speech.TEXTS.items():
                path = sounds / f"{sound}.wav"
                title = f"{name}, {kind}, {sound}"
                ours = functools.partial(timed, transcribe, server, path)
                other = functools.partial(ask, str(path), sound == "long")
                ratio, text, _ = compare(title, ours, [other], options.rounds)
                words = [re.findall(r"\w+", each.lower()) for each in (text, truth)]
                assert difflib.SequenceMatcher(None, *words, False).ratio() > 0.9, text
                if ratio < FLOORS["whisper"]:
                    yield title
                title += ", with the times of words over without"
                timing = functools.partial(timed, with_words, server, path)
                if compare(title, timing, [ours], options.rounds)[0] < FLOORS["words"]:
                    yield title


def speak(server: Server, text: str, is_whole: bool) -> tuple[float, int]:
    """Returns the seconds to the first audio, or those for each minute of all of it."""
    body = {"input": text, "response_format": "pcm"}
    started = time.perf_counter()
    with server.post("/v1/audio/speech", json=body, stream=True) as reply:
        chunks = reply.iter_content(None)
        size = len(next(chunks))
        first = time.perf_counter() - started
        size += sum(map(len, chunks))
    minutes = size / PCM_BYTES_A_MINUTE
    return (time.perf_counter() - started) / minutes if is_whole else first, size


def voice(options: argparse.Namespace) -> Iterator[str]:
    folder = speech.voice_folder()
    graph = folder / Path(speech.VOICE).name
    with served(folder) as server, peer(options.timm, "piper", graph) as ask:
        for title, sound, is_whole in (
            ("voice, short, first audio", "short", False),
            ("voice, short, for a minute of speech", "short", True),
            ("voice, long, first audio", "long", False),
            ("voice, long, for a minute of speech", "long", True),
        ):
            text = speech.TEXTS[sound]
            ours = functools.partial(speak, server, text, is_whole)
            theirs = functools.partial(ask, text, is_whole)
            if compare(title, ours, [theirs], options.rounds)[0] < FLOORS["voice"]:
                yield title


def count_entities(server: Server, texts: list[str]) -> int:
    found = server.post("/v2/models/m/generate", json={"text_input": texts}).json()
    return len(found["label"])


def count_singly(server: Server, texts: list[str], callers: int) -> int:
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(functools.partial(count_entities, server), zip(texts)))


def entities(options: argparse.Namespace) -> Iterator[str]:
    task = ["--task", "token-classification"]
    folder = exports.export(options.export, NER, exports.FOLDER / "ner", *task)
    texts = sentences(TEXTS)

    def singly(server: Server, callers: int) -> Timed:
        return functools.partial(timed, count_singly, server, texts, callers)

    with served(folder) as server, peer(options.export, "entities", NER) as ask:
        # Sorted texts spare the peer's batches their padding.
        best = [functools.partial(ask, sorted(texts, key=len), n) for n in (1, 8, 32)]
        for title, ours, theirs in (
            ("one caller", singly(server, 1), best[:1]),
            (f"{CALLERS} callers", singly(server, CALLERS), best),
            (
                "one request",
                functools.partial(timed, count_entities, server, texts),
                best,
            ),
        ):
            ratio, own, other = compare(
                f"entities, {title}", ours, theirs, options.rounds
            )
            assert own == other, f"we found {own} entities, and transformers {other}"
            if ratio < FLOORS["entities"]:
                yield f"entities, {title}"
        if options.before:
            with served(folder, options.before) as before:
                for callers, floor in FLOORS_OVER_BEFORE.items():
                    title = f"entities, {callers} caller(s), over --before"
                    theirs = [singly(before, callers)]
                    ratio, *_ = compare(
                        title, singly(server, callers), theirs, options.rounds
                    )
                    if ratio < floor:
                        yield title


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, content in (
        ("export", "Optimum"),
        ("timm", "Piper"),
        ("whisper", "faster-whisper"),
    ):
        parser.add_argument(
            name, type=lambda p: Path(p).absolute(), help=f"a venv with {content}"
        )
    parser.add_argument(
        "--only", default="", help="a pattern: tiny, base, voice or entities"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--before", type=Path, help="a checkout to compare with")
    options = parser.parse_args()
    missed = []
    os.environ.update(exports.NO_TELEMETRY)
    print("| Work | Ours, s | The peer, s | Ratio |", "|---|--:|--:|--:|", sep="\n")
    parts = {
        "tiny": functools.partial(whisper, "tiny"),
        "base": functools.partial(whisper, "base"),
        "voice": voice,
        "entities": entities,
    }
    for name in filter(re.compile(options.only).search, parts):
        missed += parts[name](options)
    print(f"\nFloors missed: {'; '.join(missed) or 'none of those measured'}")


if __name__ == "__main__":
    main()
