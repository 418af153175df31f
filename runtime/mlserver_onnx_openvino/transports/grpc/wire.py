"""gRPC's own formats within HTTP/2: message prefixes, metadata, time-outs, statuses."""

import functools
import re
import struct
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import grpc

from np_gzip_core.errors import FormatError
from np_gzip_core.streams import Buffer, from_base64, to_base64

from .status import CallError, status_details

Headers = list[tuple[bytes, bytes]]

# Each message starts with whether it is compressed, and its length.
_PREFIX = struct.Struct(">BI")
_CONTENT_TYPE = re.compile(rb"application/grpc(\+proto)?\s*(;.*)?", re.IGNORECASE)
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS_IN = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# Headers of the protocol itself, which are not metadata.
_RESERVED = frozenset(
    b"content-type te host grpc-timeout grpc-encoding grpc-accept-encoding".split()
)
_UNESCAPED = bytes(c for c in range(0x20, 0x7F) if c != ord("%"))


class Metadatum(NamedTuple):
    key: str
    value: str | bytes


class CallHeaders(NamedTuple):
    metadata: tuple[Metadatum, ...]
    encoding: bytes
    timeout_seconds: float | None


class MessageTooLong(Exception):
    """A message's prefix announces more than the limit."""


class MessageReader:
    """Cuts a request's body into messages, however it was split on the way."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._chunks: list[Buffer] = []
        self.buffered_bytes = 0

    def feed(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
            self.buffered_bytes += len(data)

    def next_message(self) -> tuple[Buffer, bool] | None:
        """Returns a message and whether it is compressed, or None until one is
        complete.
        """
        if self.buffered_bytes < _PREFIX.size:
            return None
        if len(self._chunks[0]) < _PREFIX.size:
            self._chunks = [b"".join(self._chunks)]
        flag, length = _PREFIX.unpack_from(self._chunks[0])
        if flag > 1:
            raise CallError(
                grpc.StatusCode.INTERNAL,
                f"expected 0 or 1 as a message's compression flag, got {flag}",
            )
        if length > self._limit:
            raise MessageTooLong
        end = _PREFIX.size + length
        if self.buffered_bytes < end:
            return None
        chunks = self._chunks
        data = memoryview(chunks[0] if len(chunks) == 1 else b"".join(chunks))
        self.buffered_bytes -= end
        self._chunks = [data[end:]] if self.buffered_bytes else []
        return data[_PREFIX.size : end], flag == 1


def whole_message(data: bytes, limit: int) -> Buffer | None:
    """The message, if `data` is exactly one, uncompressed and within the limit."""
    length = len(data) - _PREFIX.size
    if 0 <= length <= limit and _PREFIX.unpack_from(data) == (0, length):
        return memoryview(data)[_PREFIX.size :]
    return None


def prefix_of(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message))


def with_prefix(message: bytes) -> bytes:
    return prefix_of(message) + message


@functools.lru_cache(64)
def read_headers(headers: tuple[tuple[bytes, bytes], ...]) -> CallHeaders | None:
    """Returns None if the request is not gRPC.

    Cached, as a client's headers often repeat.
    """
    fields = dict(headers)
    if not _CONTENT_TYPE.fullmatch(fields.get(b"content-type", b"")):
        return None
    timeout = fields.get(b"grpc-timeout")
    return CallHeaders(
        tuple(_read_metadata(headers)),
        fields.get(b"grpc-encoding", b"identity"),
        None if timeout is None else _read_timeout(timeout),
    )


def _read_timeout(value: bytes) -> float:
    if not (match := _TIMEOUT.fullmatch(value)):
        raise CallError(
            grpc.StatusCode.INTERNAL,
            f"expected up to 8 digits and a unit as grpc-timeout, got {value[:40]!r}",
        )
    return int(match[1]) * _SECONDS_IN[match[2]]


def _read_metadata(headers: Iterable[tuple[bytes, bytes]]) -> Iterator[Metadatum]:
    for name, value in headers:
        if name in _RESERVED:
            continue
        key = name.decode()
        if not key.endswith("-bin"):
            yield Metadatum(key, value.decode(errors="replace"))
            continue
        try:
            # A proxy may have joined several values with commas.
            yield from (Metadatum(key, from_base64(part)) for part in value.split(b","))
        except FormatError:
            raise CallError(
                grpc.StatusCode.INTERNAL, f"expected base64 in metadata {key!r:.100}"
            ) from None


def write_metadata(
    metadata: Sequence[tuple[Any, Any]],
) -> Sequence[tuple[bytes, bytes]]:
    """Metadata whose keys are bytes is taken to be encoded already."""
    if not metadata or type(metadata[0][0]) is bytes:
        return metadata
    return [
        (key.encode(), (v if isinstance(v, str) else to_base64(v).rstrip("=")).encode())
        for key, v in metadata
    ]


@functools.lru_cache(16)
def write_status(code: grpc.StatusCode, details: str) -> Sequence[tuple[bytes, bytes]]:
    """Returns the headers of a status.

    Cached, as a storm of refusals repeats one status.
    """
    headers = [(b"grpc-status", b"%d" % code.value[0])]
    if details:
        # HTTP/2 forbids a space at either end of a value, so those are escaped too.
        text = urllib.parse.quote(status_details(details), _UNESCAPED)
        headers.append((b"grpc-message", re.sub("^ | $", "%20", text).encode()))
    return headers
