"""Accepts a port's connections, so that they can be distributed among processes."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable

_ACCEPTS_PER_TURN = 16
_PAUSE_SECONDS = 0.1


class Acceptor:
    """Takes over running listeners, and passes each new socket to `on_accept`.

    SO_REUSEPORT would not do. The kernel would spread a few connections unevenly, let
    in any other server of the same user, and reset the connections that wait for a lost
    process.
    """

    def __init__(
        self,
        listeners: Iterable[asyncio.Server],
        on_accept: Callable[[socket.socket], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_accept = on_accept
        self._sockets: list[socket.socket] = []
        for listener in listeners:
            descriptors = (os.dup(each.fileno()) for each in listener.sockets)
            self._sockets += (
                socket.socket(fileno=descriptor) for descriptor in descriptors
            )
            listener.close()
        for each in self._sockets:
            each.setblocking(False)
            # Accepted sockets inherit this.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._watch(each)

    def close(self) -> None:
        while self._sockets:
            listening = self._sockets.pop()
            self._loop.remove_reader(listening)
            listening.close()

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # Descriptors or memory have run out. The callers wait in the backlog.
                self._loop.remove_reader(listening)
                self._loop.call_later(_PAUSE_SECONDS, self._watch, listening)
                return
            self._on_accept(accepted)
