"""Accepts a port's connections, so that they can be dealt out among processes."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable

_AT_A_TIME = 16
_PAUSE_SECONDS = 0.1


class Dealer:
    """Takes the place of running listeners, and gives `deal` each new socket.

    With SO_REUSEPORT, the kernel would share a few connections out unevenly, let any
    other server of the same user in, and reset those that wait for a lost process.
    """

    def __init__(
        self, listeners: Iterable[asyncio.Server], deal: Callable[[socket.socket], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._deal = deal
        self._sockets: list[socket.socket] = []
        for listener in listeners:
            own = (os.dup(each.fileno()) for each in listener.sockets)
            self._sockets += (socket.socket(fileno=descriptor) for descriptor in own)
            listener.close()
        for each in self._sockets:
            each.setblocking(False)
            # Accepted sockets inherit this.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._watch(each)

    def close(self) -> None:
        while self._sockets:
            self._loop.remove_reader(each := self._sockets.pop())
            each.close()

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_AT_A_TIME):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # Descriptors or memory have run out. The callers wait in the backlog.
                self._loop.remove_reader(listening)
                self._loop.call_later(_PAUSE_SECONDS, self._watch, listening)
                return
            self._deal(accepted)
