"""The image and audio files that requests may carry, and how to tell them from text."""

import re

from np_gzip_core.streams import from_base64

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP")
# Each group is named after the input that takes that type of file.
_START = re.compile(
    rb"(?P<audio>(RIFF|RF64)....WAVE|fLaC|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|OggS"
    rb"|\x1aE\xdf\xa3|\0...ftyp(?!hei|avi|mif))"
    rb"|(?P<image>\xff\xd8|\x89PNG|RIFF)",
    re.DOTALL,
)
NOUNS = {"image": "an image", "audio": "an audio file"}


def input_for(data: bytes) -> str | None:
    """Returns `image` or `audio` by the first bytes of a file, or else None."""
    match = _START.match(data)
    return match.lastgroup if match else None


def file_bytes(data: bytes) -> bytes:
    """Decodes a file that may be in base64 or a data URL, or raises `FormatError`."""
    if input_for(data):
        return data
    return from_base64(data.partition(b",")[2] if data.startswith(b"data:") else data)
