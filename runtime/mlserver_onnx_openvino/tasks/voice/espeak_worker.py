"""The process that has espeak-ng's library turn texts into phonemes.

That library keeps global state, can crash on odd texts, and is under the GPL. So it is
never loaded into a server's process. A text reaches it as plain UTF-8, with neither
SSML nor phoneme input turned on.
"""

import ctypes
import ctypes.util
import re
import signal
import sys
from multiprocessing.connection import Connection

# These are constants of speak_lib.h.
_WITHOUT_AUDIO = 2
_DO_NOT_EXIT = 0x8000
_UTF8 = 1
_NAMES = 0
_IPA = 2
_SEPARATOR = "\t"
# The name of the glide between two vowels, as in "the end", and its symbol.
_GLIDE = (";", "\u02b2")
# A text at the default limit takes well under a second.
_MAX_SECONDS = 20
_MISSING = (
    "it needs espeak-ng for its phonemes. Install that with `apt-get install "
    "espeak-ng`, `dnf install espeak-ng` or `brew install espeak-ng`"
)


def _clauses(library: ctypes.CDLL, voice: bytes, text: bytes) -> list[tuple[str, int]]:
    """Returns each clause's phonemes, and how many bytes had been read by its end."""
    symbols, names = (_read(library, voice, text, mode) for mode in (_IPA, _NAMES))
    return [
        (_with_glides(clause, named), end)
        for (clause, end), (named, _) in zip(symbols, names, strict=True)
    ]


def _read(
    library: ctypes.CDLL, voice: bytes, text: bytes, mode: int
) -> list[tuple[str, int]]:
    # Otherwise a text would depend on the one before it.
    library.espeak_SetVoiceByName(voice)
    buffer = ctypes.create_string_buffer(text)
    position = ctypes.c_void_p(ctypes.addressof(buffer))
    options = mode | ord(_SEPARATOR) << 8
    clauses = []
    while position.value:
        phonemes = library.espeak_TextToPhonemes(ctypes.byref(position), _UTF8, options)
        end = position.value - ctypes.addressof(buffer) if position.value else len(text)
        clauses.append(((phonemes or b"").decode(errors="replace"), end))
    return clauses


def _with_glides(symbols: str, names: str) -> str:
    """Piper's own build writes the glide, for which released ones have no symbol."""
    written, named = (re.split(f"([ {_SEPARATOR}])", each) for each in (symbols, names))
    if len(written) == len(named):
        written = [
            _GLIDE[1] if not symbol and name == _GLIDE[0] else symbol
            for symbol, name in zip(written, named, strict=True)
        ]
    return "".join(written).replace(_SEPARATOR, "")


def main(connection: Connection, voice: str) -> None:
    """Sends a problem or None, and then answers each text until the socket closes."""
    name = ctypes.util.find_library("espeak-ng")
    if name is None:
        connection.send(_MISSING)
        return
    library = ctypes.CDLL(name)
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    if library.espeak_Initialize(_WITHOUT_AUDIO, 0, None, _DO_NOT_EXIT) <= 0:
        connection.send(_MISSING)
        return
    if library.espeak_SetVoiceByName(voice.encode()):
        connection.send(f"this espeak-ng has no voice {voice!r}: install a newer one")
        return
    connection.send(None)
    while True:
        try:
            text = connection.recv()
        except EOFError:
            return
        # When this timer runs out, its signal ends the process.
        signal.alarm(_MAX_SECONDS)
        connection.send(_clauses(library, voice.encode(), text))
        signal.alarm(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), sys.argv[2])
