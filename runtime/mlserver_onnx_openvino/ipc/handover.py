"""Passes open sockets from one process to another."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable

_TAG = struct.Struct("<Q")


class Handover:
    """One end of a socket pair.

    Each socket that it passes has a number, called its tag.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._end = end
        self._on_socket: Callable[[int, socket.socket], object] = lambda *_: None

    def send(self, tag: int, passed: socket.socket) -> bool:
        """Sends a socket and closes it here.

        Returns False if the other process cannot take it.
        """
        try:
            socket.send_fds(self._end, [_TAG.pack(tag)], [passed.fileno()])
        except OSError:
            return False
        passed.close()
        return True

    def listen(self, on_socket: Callable[[int, socket.socket], object]) -> None:
        self._on_socket = on_socket
        asyncio.get_running_loop().add_reader(self._end, self.receive)

    def receive(self) -> None:
        """Receives all sockets that have arrived."""
        with contextlib.suppress(BlockingIOError):
            while True:
                data, descriptors, _, _ = socket.recv_fds(self._end, _TAG.size, 1)
                if not data:
                    break
                # No descriptor arrives if this process has run out of them.
                for descriptor in descriptors:
                    passed = socket.socket(fileno=descriptor)
                    passed.set_inheritable(False)
                    self._on_socket(_TAG.unpack(data)[0], passed)
            asyncio.get_running_loop().remove_reader(self._end)

    def close(self) -> None:
        self._end.close()
