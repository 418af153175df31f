"""Compares a real voice with Piper's own package, and goes round the voice loop."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import openai

from mlserver_onnx_openvino.config.hub.piper import read_voice
from mlserver_onnx_openvino.tasks.voice.phonemes import Phonemizer
from tests.heavy.speech import piper_peer
from tests.heavy.speech.word_errors import (
    SPARE_SHARE,
    SPARE_WORDS,
    word_errors,
    words_of,
)
from tests.support import exports, speech
from tests.support.server import Server

# Speech is random, so each sentence is spoken this many times.
REPEATS = 3
STRESS = re.compile("[\u02c8\u02cc]")


def phoneme_problems(folder, expected):
    """Releases of espeak-ng differ in the stress of a few words."""
    phonemizer = Phonemizer(read_voice([folder], Path(speech.VOICE).name))
    equal = 0
    for text, wanted in zip(piper_peer.sentences(), expected, strict=True):
        ours, theirs = (
            "|".join(map("".join, s)) for s in (phonemizer.sentences(text), wanted)
        )
        equal += ours == theirs
        if STRESS.sub("", ours) != STRESS.sub("", theirs):
            yield f"{text!r} has the phonemes {ours}, and in Piper {theirs}"
    print(f"{equal} of {len(expected)} texts have exactly Piper's phonemes")


def hearing_problems(client, texts, piper):
    def errors(file, text):
        heard = client.audio.transcriptions.create(
            model="whisper", file=file, language="en"
        )
        return word_errors(heard.text, text)

    ours = 0
    theirs = 0
    for number, text in enumerate(texts):
        spoken = client.audio.speech.create(model="voice", voice="alloy", input=text)
        ours += errors(spoken.content, text)
        theirs += errors((piper / f"{number}.wav").read_bytes(), text)
    words = len(words_of(" ".join(texts)))
    print(f"Of {words} words, Whisper mishears {ours} of ours and {theirs} of Piper's")
    if ours > theirs + SPARE_SHARE / 3 * words + SPARE_WORDS:
        yield "Whisper hears our speech worse than Piper's"


def loop_problems(client):
    def speak(text):
        return client.audio.speech.create(
            model="voice", voice="alloy", input=text
        ).content

    question = client.audio.transcriptions.create(
        model="whisper",
        file=speak("What is the capital of France?"),
        response_format="verbose_json",
        timestamp_granularities=["word"],
    )
    messages = [{"role": "user", "content": question.text}]
    chat = client.chat.completions.create(
        model="chat", messages=messages, max_tokens=30
    )
    answer = speak(chat.choices[0].message.content)
    heard = client.audio.transcriptions.create(model="whisper", file=answer).text
    print([(word.word, word.start, word.end) for word in question.words], heard)
    if len(question.words) != 6 or "paris" not in heard.lower():
        yield "the voice loop has not answered its question"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a venv with Optimum")
    parser.add_argument("piper", type=Path, help="a venv with piper-tts")
    options = parser.parse_args()
    os.environ.update(exports.NO_TELEMETRY)
    models = {
        "voice": speech.voice_folder(),
        "whisper": exports.whisper(options.export, "openai/whisper-tiny"),
        "chat": exports.pulled(exports.SMOL, "smollm2-int8", "--weights", "int8"),
    }
    texts = re.split(r"(?<=\.) ", speech.TEXTS["long"]) * REPEATS
    graph = models["voice"] / Path(speech.VOICE).name
    python = options.piper.absolute() / "bin/python"
    command = [python, "-P", piper_peer.__file__, graph, json.dumps(texts)]
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory() as root,
    ):
        piper = exports.make_once(Path(scratch, "piper"), command)
        expected = json.loads((piper / "phonemes.json").read_text())
        problems = list(phoneme_problems(models["voice"], expected))
        for name, folder in models.items():
            Path(root, name).symlink_to(folder)
        with Server(root, openvino_cache_dir=None) as server:
            client = openai.OpenAI(
                base_url=f"{server.wait(seconds=600).url}/v1", api_key="-"
            )
            problems += [
                *hearing_problems(client, texts, piper),
                *loop_problems(client),
            ]
    print(*problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
