"""Runs Piper's own package, in its environment.

A new folder gets a WAV file for each text of a JSON list, and the phonemes of each line
of `sentences.txt`.
"""

import json
import sys
import wave
from pathlib import Path


def sentences():
    lines = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    return [line.replace("\\n", "\n") for line in lines]


def main(graph, texts, folder):
    from piper import PiperVoice

    voice = PiperVoice.load(graph)
    folder = Path(folder)
    folder.mkdir()
    phonemes = [list(filter(None, voice.phonemize(text))) for text in sentences()]
    (folder / "phonemes.json").write_text(json.dumps(phonemes))
    for number, text in enumerate(json.loads(texts)):
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            voice.synthesize_wav(text, sound)


if __name__ == "__main__":
    main(*sys.argv[1:])
