"""Short audio files beside hours of silence and absurd files, all to one Whisper."""

import base64
import random
import time

import numpy as np

from tests.heavy.soak.saboteurs import Actor
from tests.support import graphs, whisper
from tests.support.whisper import RATE, encoded, syllables

TEXTS = {whisper.LOW: "aé", whisper.HIGH: "bé"}
FORMATS = [
    ("wav", "pcm_s16le", 16000),
    ("wav", "pcm_s16le", 44101),
    ("mp3", "libmp3lame", 44100),
    ("ogg", "libopus", 48000),
    ("flac", "flac", 96000),
]


def add_speech_model(root):
    whisper.save(root / "whisper")
    # A file that had to wait for all of the silence would time out.
    graphs.save_settings(root / "whisper", {"timeout": 10})


class SpeechCaller(Actor):
    KINDS = ("short_audio", "hours_of_silence", "absurd_rate")

    def __init__(self, server, seed):
        self.server = server
        self.random = random.Random(seed)
        self.files = [
            (encoded(syllables(hertz), *form), text)
            for hertz, text in TEXTS.items()
            for form in FORMATS
        ]
        silence = encoded(np.zeros(RATE * 600, "f"), "flac", "flac")
        self.silence = base64.b64encode(silence).decode()

    def short_audio(self):
        file, text = self.random.choice(self.files)
        reply = self.transcribe(file)
        assert reply.ok, reply.text
        return "right, with audio" if reply.json()["text"] == text else "wrong"

    def hours_of_silence(self):
        time.sleep(5)
        reply = self.generate("whisper", timeout=300, audio=[self.silence] * 12)
        assert reply.ok, reply.text
        is_right = reply.json()["text_output"] == [""] * 12
        return "right, with two hours of silence" if is_right else "wrong"

    def absurd_rate(self):
        """The rate is at byte 24 of a WAV file."""
        file = bytearray(self.files[0][0])
        file[24:28] = self.random.randrange(10**6, 10**8).to_bytes(4, "little")
        reply = self.transcribe(bytes(file))
        assert reply.status_code == 400, reply.text
        return "refused an absurd sample rate"

    def transcribe(self, file):
        time.sleep(self.random.uniform(0, 0.5))
        return self.server.post(
            "/v1/audio/transcriptions", data={"model": "whisper"}, files={"file": file}
        )
