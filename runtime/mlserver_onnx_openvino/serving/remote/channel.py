"""Pickled messages over one end of a socket pair."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

_LENGTH = struct.Struct("<Q")


class Channel(asyncio.Protocol):
    """Each message is a call's number and a value."""

    def __init__(
        self, on_message: Callable[[int, Any], None], on_close: Callable[[], None]
    ) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._buffer = bytearray()

    async def open(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, number: int, value: Any) -> None:
        if not self._transport.is_closing():
            data = pickle.dumps((number, value), protocol=5)
            self._transport.writelines([_LENGTH.pack(len(data)), data])

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        buffer, used = self._buffer, 0
        buffer += data
        while len(buffer) >= (start := used + _LENGTH.size):
            end = start + _LENGTH.unpack_from(buffer, used)[0]
            if len(buffer) < end:
                break
            with memoryview(buffer) as view:
                number, value = pickle.loads(view[start:end])
            self._on_message(number, value)
            used = end
        del buffer[:used]
