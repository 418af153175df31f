"""gzip and base64, with inflation that stops at a given size."""

import binascii
import struct
import zlib

import deflate
import pybase64

from .errors import FormatError

Buffer = bytes | bytearray | memoryview

GZIP_MAGIC = b"\x1f\x8b"
# On float tensors, level 6 takes four times as long as level 1 and saves 6%.
_LEVEL = 1
# Up to this size, setting up a compressor costs much and saves nothing.
_LARGEST_STORED = 128
_GZIP_WITH_LEAST_WINDOW = 16 + 9
_TRAILER = struct.Struct("<II")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SMALLEST_MEMBER = 20
_LARGEST_RATIO = 1032
_FIRST_WINDOW = 256
_LAST_WINDOW = 1 << 20
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class OverflowingStream(FormatError):
    """The stream holds more than the caller allowed."""


def compress(raw: Buffer) -> bytes:
    if len(raw) <= _LARGEST_STORED:
        return zlib.compress(raw, 0, _GZIP_WITH_LEAST_WINDOW)
    return bytes(deflate.gzip_compress(raw, _LEVEL))


def inflate(stream: bytes, at_most: int) -> bytearray:
    """Undo any number of gzip members or zlib streams laid end to end."""
    return _inflate_single_member(stream, at_most) or _inflate_members(stream, at_most)


def _inflate_single_member(stream: bytes, at_most: int) -> bytearray | None:
    """Inflate the usual single gzip member with libdeflate. None means: try zlib."""
    if len(stream) < _SMALLEST_MEMBER or not stream.startswith(GZIP_MAGIC):
        return None
    _, size = _TRAILER.unpack_from(stream, -_TRAILER.size)
    if not 0 < size <= at_most or size > len(stream) * _LARGEST_RATIO:
        return None
    try:
        raw: bytearray = deflate.gzip_decompress(stream, size)
    except (deflate.DeflateError, ValueError):
        return None
    # libdeflate stops after one member and does not say where. That member was the
    # whole stream if its trailer occurs at the end and nowhere before.
    own = _TRAILER.pack(deflate.crc32(raw), len(raw))
    return raw if stream.find(own) == len(stream) - 8 else None


def _inflate_members(stream: bytes, at_most: int) -> bytearray:
    raw = bytearray()
    view = memoryview(stream)
    position = 0
    while position < len(view):
        member = zlib.decompressobj(_GZIP_OR_ZLIB)
        # zlib copies the input that follows a member. A window that starts small keeps
        # a stream of many tiny members linear in time.
        window = _FIRST_WINDOW
        while not member.eof:
            piece = member.unconsumed_tail
            if not piece:
                piece = bytes(view[position : position + window])
                position += len(piece)
                window = min(2 * window, _LAST_WINDOW)
            room = min(at_most + 1 - len(raw), _LAST_WINDOW)
            try:
                inflated = member.decompress(piece, room)
            except zlib.error as error:
                raise FormatError(f"not a valid gzip stream ({error})") from None
            if not (piece or inflated or member.eof):
                raise FormatError("the gzip stream is cut short")
            raw += inflated
            if len(raw) > at_most:
                raise OverflowingStream(f"it inflates to more than {at_most} bytes")
        position -= len(member.unused_data)
    return raw


def inflates_to_prefix(stream: bytes, prefix: bytes) -> bool:
    try:
        start = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(stream, len(prefix))
    except zlib.error:
        return False
    return start == prefix


def to_base64(data: Buffer) -> str:
    return pybase64.b64encode_as_string(data)


def from_base64(text: str | bytes) -> bytes:
    """Decode either alphabet, padded or not, with or without line breaks."""
    try:
        return pybase64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        pass
    try:
        data = text.encode("ascii") if isinstance(text, str) else text
        data = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise FormatError("not valid base64") from None
