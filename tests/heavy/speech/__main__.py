"""Counts our word errors on recorded speech, beside transformers and faster-whisper."""

import argparse
import hashlib
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.heavy.speech import recordings
from tests.support import exports
from tests.support.server import PROJECT, Server

CACHE = PROJECT / ".cache"
# We may have this many more errors than the better peer: a share of the words, and
# a few more for small groups. Another cut or rounding changes about that many.
SPARE_SHARE = 0.03
SPARE_WORDS = 2
# How far a first cue may start from its speech, in seconds.
START_TOLERANCE = 1
DIGITS = "zero one two three four five six seven eight nine ten"


def words_of(text):
    names = {str(number): name for number, name in enumerate(DIGITS.split())}
    words = re.findall(r"\w+", text.lower().replace("'", ""))
    return [names.get(word, word) for word in words]


def word_errors(text, truth):
    """The fewest substitutions, insertions and deletions between the two."""
    heard = words_of(text)
    row = list(range(len(heard) + 1))
    for count, word in enumerate(words_of(truth), 1):
        previous = row
        row = [count]
        for at, other in enumerate(heard):
            substituted = previous[at] + (word != other)
            row.append(min(substituted, previous[at + 1] + 1, row[-1] + 1))
    return row[-1]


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
        fields = {"response_format": "verbose_json"}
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
    folder = exports.FOLDER / Path(source).name
    task = ["--task", "automatic-speech-recognition-with-past"]
    exports.export(options.export, source, folder, *task)
    problems = report(groups, our_replies(folder, files), peers)
    print(*problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
