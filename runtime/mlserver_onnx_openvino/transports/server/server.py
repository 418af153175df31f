"""Serves one ASGI application on the connections of one port."""

import asyncio
import contextlib
import email.utils
import socket
import ssl
from collections.abc import Callable

from starlette.types import ASGIApp

from np_gzip_core.limits import max_request_bytes

from ..shedding import open_connections
from .acceptor import Acceptor
from .connection import Connection, ServerState
from .http1 import Http1Connection
from .http2 import Http2Connection

# The start of what an HTTP/2 client sends first. No HTTP/1.1 request begins like this.
_HTTP2_PREFACE = b"PRI "


class AsgiServer:
    """Pass `new_connection` to a listener as its protocol factory.

    A connection speaks HTTP/2 if its client starts with that, and otherwise HTTP/1.1.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        root_path: str = "",
        access_log: bool = False,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.app = app
        self._tls = tls
        self._state = ServerState(app, root_path, access_log)
        # These are the listeners that call `new_connection`, including any that uvicorn
        # owns.
        self.listeners: list[asyncio.Server] = []
        self._closers: list[Callable[[], None]] = []
        self._handshakes: set[asyncio.Task[None]] = set()
        self._tick()

    def new_connection(self) -> Connection:
        return _NewConnection(self._state)

    async def listen(
        self, host: str | None, port: int, reuse_port: bool = False
    ) -> None:
        """None as `host` means every address, IPv4 and IPv6."""
        listener = await asyncio.get_running_loop().create_server(
            self.new_connection,
            host,
            port,
            reuse_port=reuse_port,
            backlog=2048,
            ssl=self._tls,
        )
        self.listeners.append(listener)
        self._closers.append(listener.close)

    def share(self, hand_over: Callable[[socket.socket], bool]) -> None:
        """From now on, this server keeps only the connections that `hand_over`
        declines.
        """

        def on_accept(accepted: socket.socket) -> None:
            if not hand_over(accepted):
                self.adopt(accepted)

        self._closers.append(Acceptor(self.listeners, on_accept).close)

    def adopt(self, accepted: socket.socket) -> None:
        """Serve a connection that was accepted elsewhere."""

        async def connect() -> None:
            with contextlib.suppress(OSError):  # The client has left, or has no TLS.
                await asyncio.get_running_loop().connect_accepted_socket(
                    self.new_connection, accepted, ssl=self._tls
                )

        task = asyncio.create_task(connect())
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    async def stop(self, grace: float) -> None:
        """Let the requests in flight finish, for up to `grace` seconds."""
        self._state.is_stopping = True
        connections = self._state.connections
        for close in self._closers:
            close()
        for connection in list(connections):
            connection.shutdown()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while connections:
                    await asyncio.sleep(0.01)
        for connection in list(connections):
            connection.transport.abort()
        self._timer.cancel()

    def _tick(self) -> None:
        self._state.date = email.utils.formatdate(usegmt=True).encode()
        self._timer = asyncio.get_running_loop().call_later(1, self._tick)
        for connection in list(self._state.connections):
            connection.tick()
        self._drop_stalled()

    def _drop_stalled(self) -> None:
        """Limits the unsent ends of replies, which the budget no longer counts."""
        stalled = [(n, c) for c in self._state.connections if (n := c.stalled_bytes())]
        excess = sum(size for size, _ in stalled) - max_request_bytes()
        for size, connection in sorted(stalled, key=lambda pair: -pair[0]):
            if excess > 0:
                connection.transport.abort()
                excess -= size


class _NewConnection(Connection):
    """Reads enough to tell the version of HTTP, and then hands the socket over."""

    _received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.state.is_stopping:
            self.shutdown()

    def feed(self, data: bytes | memoryview) -> None:
        self._received += data
        start = self._received[: len(_HTTP2_PREFACE)]
        if start != _HTTP2_PREFACE and _HTTP2_PREFACE.startswith(start):
            return
        kind = Http2Connection if start == _HTTP2_PREFACE else Http1Connection
        connection = kind(self.state)
        self.state.connections.discard(self)
        open_connections.remove(self)
        self.transport.set_protocol(connection)
        connection.connection_made(self.transport)
        connection.feed(self._received)

    def is_idle(self) -> bool:
        return True

    def awaits_client(self) -> bool:
        return True

    def shutdown(self) -> None:
        self.transport.close()
