"""Turns a text into the phonemes of its sentences, as Piper does."""

import re
import unicodedata
from collections.abc import Iterator

from ...config.hub.piper import Voice
from ...core.errors import LoadError
from .espeak import Espeak

# espeak-ng takes some of these for commands.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# It puts marks such as "(fr)" around the words of another language.
_LANGUAGE_MARK = re.compile(r"\([^)]+\)")
# Piper passes the punctuation that ends a clause on to the voice. Released versions of
# espeak-ng do not report it, so it is read from the text. These are its usual forms.
_PUNCTUATION = {
    **dict.fromkeys(".\u3002\uff0e\u0589\u06d4\u0964\u1362", "."),
    **dict.fromkeys("?\uff1f\u061f\u037e", "?"),
    **dict.fromkeys("!\uff01", "!"),
    **dict.fromkeys(",\uff0c\u3001\u060c", ", "),
    **dict.fromkeys(":\uff1a", ": "),
    **dict.fromkeys(";\uff1b\u061b\u2013\u2014", "; "),
}
_SENTENCE_ENDS = (".", "?", "!")
_ENDING = re.compile(r"[\W_]*\Z")
_ELLIPSIS = re.compile(r"\.{3}|\u2026")
_PARAGRAPH = re.compile(r"\n\s*\n")


class Phonemizer:
    """Any thread may use it. The constructor refuses a kind of voice that we lack."""

    def __init__(self, voice: Voice) -> None:
        if voice.phoneme_type not in ("espeak", "text"):
            raise LoadError(
                f"this runtime lacks the phoneme_type {voice.phoneme_type!r}: use a "
                "voice whose type is espeak or text"
            )
        self._espeak = None
        if voice.phoneme_type == "espeak":
            if voice.espeak.voice == "ar":
                raise LoadError(
                    "an Arabic voice needs a model that adds the vowels, which this "
                    "runtime lacks"
                )
            if not re.fullmatch(r"\w[\w+/-]*", voice.espeak.voice):
                raise LoadError("its file names no `espeak.voice`, such as en-us")
            self._espeak = Espeak(voice.espeak.voice)
        clusters = sorted(map("".join, voice.vowel_clusters), key=len, reverse=True)
        self._phoneme = re.compile(
            "|".join([*map(re.escape, clusters), "."]), re.DOTALL
        )

    def sentences(self, text: str) -> list[list[str]]:
        text = _CONTROLS.sub(" ", text)
        sentences = _spoken(self._espeak, text) if self._espeak else [text]
        return [
            self._phoneme.findall(unicodedata.normalize("NFD", sentence))
            for sentence in sentences
            if sentence
        ]


def _spoken(espeak: Espeak, text: str) -> Iterator[str]:
    data = text.encode()
    sentence = ""
    start = 0
    for phonemes, end in espeak.clauses(data):
        clause = data[start:end].decode(errors="ignore")
        if end < len(data):
            # The library has read the next clause's first character too.
            clause = clause[:-1]
        start += len(clause.encode())
        punctuation, ends_sentence = _ending_of(clause)
        sentence += _LANGUAGE_MARK.sub("", phonemes) + punctuation
        if ends_sentence:
            yield sentence
            sentence = ""
    yield sentence


def _ending_of(clause: str) -> tuple[str, bool]:
    """Returns a clause's punctuation, and whether its sentence ends with it."""
    ending = _ENDING.search(clause)
    assert ending
    if _PARAGRAPH.search(ending[0]):
        return "", True
    if _ELLIPSIS.search(ending[0]):
        return "", False
    marks = (_PUNCTUATION[sign] for sign in ending[0] if sign in _PUNCTUATION)
    punctuation = next(marks, "")
    return punctuation, punctuation in _SENTENCE_ENDS
