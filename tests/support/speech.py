"""Speech for the heavier checks. Run as a script, it has Piper speak `TEXTS`."""

import subprocess
import sys
import wave
from pathlib import Path

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_STORY = """
The town council voted on Tuesday to rebuild the old stone bridge, which has been closed
since the spring floods. The work will take two years. Until then, a ferry will carry
people and bicycles across the river. Shop owners on the east bank say that they have
lost a third of their customers, and have asked for help with their rent. The harbor
froze in the second week of January, which nobody alive could remember. Children walked
out on the ice, and the captain, having nothing to do, painted every bench in the park.
When the weather turned, the wind took two boats with it, and people argued until June
about who should pay. Bread goes stale faster in a cold place than in a warm one. That
is mostly not a loss of water. The starch slowly forms crystals again, and warming a
slice melts some of them, which is why toast seems fresh. My grandmother kept bees
behind the barn, and every morning she told them the news of the family. She believed
that they would leave if a wedding or a birth were kept secret from them. The library on
the market square will stay open late on Fridays. After a dry summer, the river was so
low that the boats could not run. She repaired the clock with a spring that she had
found in an old camera. Most of the guests arrived by train, and walked the last mile in
the rain. Nobody complained, because the soup was hot and the fire was already burning.
"""
TEXTS = {
    "short": "The library on the market square will stay open late on Fridays. After a "
    "dry summer, the river was so low that the boats could not run. Nobody complained.",
    "long": " ".join(_STORY.split()),
}
# espeak-ng speaks this one, as Piper's voices here know only English.
SPANISH = "Buenos días. El niño tiene una casa grande. Mañana vamos a España."


def spoken(environment, folder):
    """A WAV file for each of `TEXTS`, and `spanish.wav`. The venv has piper-tts."""
    from tests.support.exports import make_once

    return make_once(folder, [environment.absolute() / "bin/python", "-P", __file__])


def voice_folder():
    from tests.support.exports import pulled

    return pulled("rhasspy/piper-voices", "voice", "--file", VOICE)


def main(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    files = (
        hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")
    )
    voice = PiperVoice.load(*files)
    folder.mkdir()
    for name, text in TEXTS.items():
        with wave.open(str(folder / f"{name}.wav"), "wb") as sound:
            voice.synthesize_wav(text, sound)
    command = [
        "espeak-ng",
        "-v",
        "es",
        "-s",
        "140",
        "-w",
        folder / "spanish.wav",
        SPANISH,
    ]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
