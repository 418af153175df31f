"""Checks our words and their times on recorded speech, beside those of our peers."""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.heavy.speech import recordings, word_times
from tests.heavy.speech.word_errors import (
    SPARE_SHARE,
    SPARE_WORDS,
    word_errors,
    words_of,
)
from tests.support import exports
from tests.support.server import PROJECT, Server

CACHE = PROJECT / ".cache"
# How far a first cue may start from its speech, in seconds.
START_TOLERANCE = 1
# The times of words are compared on these groups.
SHORT = ("clean", "two sentences")
LONG = "long, pauses of 1 s"


def peer_texts(python, peer, model, files):
    """The peers are slow, so their texts are kept until the files change."""
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    output = CACHE / "transcripts" / f"{peer}-{Path(model).name}-{digest}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        script = Path(__file__).with_name("peer.py")
        exports.make_once(output, [python, "-P", script, peer, model, folder])
    return json.loads(output.read_text())


def our_replies(folder, files):
    def transcribe(data):
        fields = {
            "response_format": "verbose_json",
            "timestamp_granularities[]": "word",
        }
        reply = server.post(
            "/v1/audio/transcriptions", data=fields, files={"file": data}
        )
        assert reply.ok, reply.text
        return reply.json()

    with tempfile.TemporaryDirectory() as root:
        Path(root, "whisper").symlink_to(folder)
        with (
            Server(root, openvino_cache_dir=None) as server,
            ThreadPoolExecutor(2) as pool,
        ):
            server.wait(seconds=600)
            return dict(zip(files, pool.map(transcribe, files.values()), strict=True))


def problems_of(recording, reply, is_music):
    """A word that is made up for music counts only as a word error."""
    if recording.text and not reply["text"]:
        yield f"no text for {recording.text!r}"
    if reply["text"] and not (recording.text or is_music):
        yield f"{reply['text']!r} for no speech"
    if recording.start is not None and reply["segments"]:
        start = reply["segments"][0]["start"]
        if abs(start - recording.start) > START_TOLERANCE:
            yield f"a cue at {start} s for speech at {recording.start} s"


def report(groups, replies, peers):
    """Prints a row for each group, and returns what is wrong."""
    problems = []
    ours = {name: reply["text"] for name, reply in replies.items()}
    print(f"| Recordings | Words | Ours | {' | '.join(peers)} |")
    print("|---|--:|--:|--:|--:|")
    for title, group in groups.items():
        words = sum(len(words_of(recording.text)) for recording in group.values())
        errors = [
            sum(word_errors(texts[name], each.text) for name, each in group.items())
            for texts in (ours, *peers.values())
        ]
        print(f"| {title} | {words} | {' | '.join(map(str, errors))} |")
        if errors[0] > min(errors[1:]) + SPARE_SHARE * words + SPARE_WORDS:
            problems.append(f"{title}: more errors than a peer")
        for name, recording in group.items():
            found = problems_of(recording, replies[name], "music" in title)
            problems += (f"{title}: {problem}" for problem in found)
    return problems


def main():
    parser = argparse.ArgumentParser(prog="make verify-speech", description=__doc__)
    parser.add_argument("export", type=Path, help="a venv with Optimum and CTranslate2")
    parser.add_argument("whisper", type=Path, help="a venv with faster-whisper")
    parser.add_argument("--size", default="tiny", help="such as base (%(default)s)")
    options = parser.parse_args()
    os.environ.update(exports.NO_TELEMETRY)
    source = f"openai/whisper-{options.size}"
    groups = {
        title: {f"{number}-{n}.wav": each for n, each in enumerate(group)}
        for number, (title, group) in enumerate(recordings.groups().items())
    }
    files = {
        name: recordings.as_wav(recording.samples)
        for group in groups.values()
        for name, recording in group.items()
    }
    converted = exports.for_ctranslate2(options.export, source)
    peers = {
        peer: peer_texts(environment.absolute() / "bin/python", peer, model, files)
        for peer, environment, model in (
            ("transformers", options.export, source),
            ("faster-whisper", options.whisper, converted),
        )
    }
    folder = exports.whisper(options.export, source)
    replies = our_replies(folder, files)
    problems = report(groups, replies, peers)
    short = {name: files[name] for title in SHORT for name in groups[title]}
    long = {name: files[name] for name in groups[LONG]}
    python = options.export.absolute() / "bin/python"
    references = peer_texts(python, "words", source, short | long)
    smaller = our_replies(exports.in_int8(folder), short)
    print("\n| Recordings | Words | Within 40 ms | Within 200 ms |\n|---|--:|--:|--:|")
    for title, names, given in (
        ("Up to 30 s", short, replies),
        ("Up to 30 s, int8", short, smaller),
        ("Long", long, replies),
    ):
        chosen = {name: given[name] for name in names}
        problems += word_times.report(title, chosen, references, names is long)
    print(*problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
