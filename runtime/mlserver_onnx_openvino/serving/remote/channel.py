"""Numbered messages over one end of a socket pair."""

import asyncio
import enum
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from np_gzip_core.streams import Buffer

from .packets import pack_value

# A message's kind, the number of its call, and the length of its body.
_HEADER = struct.Struct("<BQQ")
_READ_BYTES = 128 * 1024
_SOCKET_BYTES = 4 << 20


class Kind(enum.IntEnum):
    """Each comment says what the message's value is."""

    # From the server to the model's process.
    OPEN = enum.auto()  # A `Recipe`, or None for a model that is loaded there already.
    INFER = enum.auto()  # A request.
    STREAM = enum.auto()  # A request.
    MORE = enum.auto()  # Nothing. A part of a stream has been passed on.
    WITHDRAW = enum.auto()  # Nothing. The caller has left.
    # From the model's process, about one call. A stream has an END after its results.
    RESULT = enum.auto()  # A result, or the `ModelInfo` in reply to OPEN.
    END = enum.auto()  # Nothing.
    ERROR = enum.auto()  # The exception.
    HOLD = enum.auto()  # How many more bytes the request now holds.
    # From the model's process, about itself.
    STATUS = enum.auto()  # Whether it is ready, and its `Statistics`.
    LOG = enum.auto()  # The fields of a log record.
    ENDING = enum.auto()  # The calls that are to blame, and their error.


class Channel(asyncio.BufferedProtocol):
    """Calls `on_message` with each message's kind, call and body, on the event loop.

    A large body is read straight into memory of its own, a part in each iteration of
    the loop, so that it delays nothing else.
    """

    def __init__(
        self,
        on_message: Callable[[int, int, memoryview], None],
        on_close: Callable[[], None],
    ) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._buffer, self._buffered = memoryview(bytearray(_READ_BYTES)), 0
        # The message whose body is arriving, and the part of the body that is missing.
        self._arriving: tuple[int, int, memoryview] | None = None
        self._missing = self._buffer[:0]
        self._transport: asyncio.Transport | None = None

    async def open(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, kind: Kind, call: int, parts: Sequence[Buffer] = ()) -> None:
        if self._transport and not self._transport.is_closing():
            header = _HEADER.pack(kind, call, size := sum(map(len, parts)))
            if size <= _READ_BYTES:
                self._transport.write(b"".join([header, *parts]))
            else:
                self._transport.writelines([header, *filter(len, parts)])

    def send_value(self, kind: Kind, call: int, value: Any) -> None:
        self.send(kind, call, pack_value(value))

    def close(self, flush: bool = False) -> None:
        if self._transport:
            (self._transport.close if flush else self._transport.abort)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = self._arriving = None
        self._on_close()

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._missing if self._arriving else self._buffer[self._buffered :]

    def buffer_updated(self, size: int) -> None:
        if self._arriving:
            self._missing = self._missing[size:]
            if not self._missing:
                message, self._arriving = self._arriving, None
                self._missing = self._buffer[:0]
                self._on_message(*message)
            return
        data = self._buffer[: self._buffered + size]
        while len(data) >= _HEADER.size:
            kind, call, length = _HEADER.unpack_from(data)
            present, data = data[_HEADER.size :][:length], data[_HEADER.size + length :]
            if len(present) == length:
                self._on_message(kind, call, memoryview(bytes(present)))
            else:
                # Unlike a bytearray, this is not filled with zeros first.
                body = np.empty(length, np.uint8).data
                body[: len(present)] = present
                self._arriving, self._missing = (kind, call, body), body[len(present) :]
        self._buffered = len(data)
        if data:
            self._buffer[: len(data)] = bytes(data)
