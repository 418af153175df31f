"""Numbered messages over one end of a socket pair."""

import asyncio
import contextlib
import enum
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from np_gzip_core.streams import Buffer

from .packets import pack_now

# A message's kind, the number of its call, and the length of its body.
_HEADER = struct.Struct("<BQQ")
_PART = 1 << 20
_SOCKET_BYTES = 4 << 20


class Kind(enum.IntEnum):
    """Each comment says what the message's value is."""

    # From the server to the model's process.
    OPEN = enum.auto()  # A `ModelSpec`.
    INFER = enum.auto()  # The number of a model in that process, and a request.
    STREAM = enum.auto()  # The same.
    MORE = enum.auto()  # Nothing. A part of a stream has been passed on.
    WITHDRAW = enum.auto()  # Nothing. The caller has left.
    # From the model's process, about one call. A stream's last result is None.
    RESULT = enum.auto()  # A result, or the `ModelInfo` in reply to OPEN.
    ERROR = enum.auto()  # The exception.
    HOLD = enum.auto()  # How many more bytes the request now holds.
    # From the model's process, about itself.
    STATUS = enum.auto()  # Its `Statistics`.
    LOG = enum.auto()  # The fields of a log record.
    ENDING = enum.auto()  # The calls that are to blame, and their error.
    # Between the supervisor and a front end, with RESULT, ERROR and WITHDRAW.
    CALL = enum.auto()  # A method's name and its arguments.


class Channel:
    """Calls `on_message` with each message's kind, call and body, on the event loop."""

    def __init__(self, on_message: Callable[[int, int, memoryview], None]) -> None:
        self._on_message = on_message
        self.closed = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None

    async def open(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        reader, self._writer = await asyncio.open_connection(sock=end, limit=_PART)
        self._reading = asyncio.create_task(self._read(reader))

    def send(self, kind: Kind, call: int, parts: Sequence[Buffer] = ()) -> None:
        if self._writer and not self._writer.is_closing():
            header = _HEADER.pack(kind, call, sum(map(len, parts)))
            self._writer.writelines([header, *filter(len, parts)])

    def send_value(self, kind: Kind, call: int, value: Any) -> None:
        self.send(kind, call, pack_now(value))

    def close(self, flush: bool = False) -> None:
        if self._writer:
            (self._writer.close if flush else self._writer.transport.abort)()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        read = reader.readexactly
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                kind, call, size = _HEADER.unpack(await read(_HEADER.size))
                # A large body is copied in parts, so that it delays nothing else.
                body = np.empty(size, np.uint8).data
                for at in range(0, size, _PART):
                    body[at : at + _PART] = await read(min(_PART, size - at))
                self._on_message(kind, call, body)
        self.close()
        self.closed.set()
