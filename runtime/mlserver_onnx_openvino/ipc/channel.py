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

# The header has a message's kind, the number of its call, and the length of its body.
_HEADER = struct.Struct("<BQQ")
_PART = 1 << 20
_SOCKET_BYTES = 4 << 20


class Kind(enum.IntEnum):
    """The kinds of message. Each comment says what the body holds."""

    # From the caller.
    NOTIFY = enum.auto()  # A method's name and its arguments. It gets no reply.
    CALL = enum.auto()  # The same, for a method with one result.
    STREAM = enum.auto()  # The same, for a method that yields results.
    ACK = enum.auto()  # Nothing. The caller has consumed one result of a stream.
    CANCEL = enum.auto()  # Nothing. The caller no longer waits.
    # From the process that was called.
    RESULT = enum.auto()  # A result.
    PROGRESS = enum.auto()  # A value that the method reports before its result.
    ERROR = enum.auto()  # The exception that ended the call.
    END = enum.auto()  # Nothing. The stream has no more results.


class Channel:
    """Sends and receives messages, on the event loop.

    `on_message` gets each message's kind, call number and body. `on_close` is called
    once, when the connection has ended.
    """

    def __init__(
        self,
        on_message: Callable[[int, int, memoryview], None],
        on_close: Callable[[], None],
    ) -> None:
        self._on_message = on_message
        self._on_close = on_close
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
        """With `flush`, the messages that wait to be written are sent first."""
        if self._writer is None:
            return
        if flush:
            self._writer.close()
        else:
            self._writer.transport.abort()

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
        self._on_close()
