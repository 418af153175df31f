"""What HTTP/1.1 and HTTP/2 connections have in common."""

import abc
import asyncio
import urllib.parse
from dataclasses import dataclass, field
from typing import Any, cast

from starlette.types import ASGIApp, Scope

from ...config.server_settings import server_settings
from ..context import CANCELS
from ..shedding import open_connections

HeaderList = list[tuple[bytes, bytes]]

# This is longer than the minute after which load balancers usually drop an idle
# connection.
IDLE_SECONDS = 75
# How long a client gets to close its side, once it has been sent everything.
_LINGER_SECONDS = 2
_READ_BYTES = 256 * 1024
_ASGI = {"version": "3.0", "spec_version": "2.3"}


@dataclass
class ServerState:
    """What all connections of one port share."""

    app: ASGIApp
    root_path: str = ""
    access_log: bool = False
    is_stopping: bool = False
    # The value of the Date header.
    date: bytes = b""
    connections: set["Connection"] = field(default_factory=set)
    # The event loop keeps only weak references to tasks, so these are held here.
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    # Every read is parsed before the next one starts, so one buffer serves them all.
    buffer: memoryview = field(
        default_factory=lambda: memoryview(bytearray(_READ_BYTES))
    )


class Connection(asyncio.BufferedProtocol, abc.ABC):
    """One client's socket. Everything here runs on the event loop."""

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.loop = asyncio.get_running_loop()
        self.is_write_paused = False
        self.is_closing = False
        self.writes_at_once = False
        # The client has shut its sending side.
        self.has_eof = False
        self._idle_seconds = 0
        self._stalled_seconds = 0
        self._unsent_bytes = 0

    @abc.abstractmethod
    def feed(self, data: bytes | memoryview) -> None:
        """Handle bytes from the client. They are valid only during the call."""

    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Whether the connection may be closed if it stays silent."""

    @abc.abstractmethod
    def awaits_client(self) -> bool:
        """Returns whether the connection has no complete request that waits for a
        reply.
        """

    @abc.abstractmethod
    def shutdown(self) -> None:
        """Take no new requests, and close once those in flight are answered."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.state.connections.add(self)
        open_connections.add(self)
        client, server = map(transport.get_extra_info, ("peername", "sockname"))
        self._scope: dict[str, Any] = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "client": client and client[:2],
            "server": server and server[:2],
            "root_path": self.state.root_path,
            CANCELS: False,
        }

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closing = True
        self.state.connections.discard(self)
        open_connections.remove(self)

    def get_buffer(self, size_hint: int) -> memoryview:
        return self.state.buffer

    def buffer_updated(self, size: int) -> None:
        if not self.is_closing:
            self._idle_seconds = 0
            open_connections.heard_at[self] = self.loop.time()
            self.feed(self.state.buffer[:size])

    def pause_writing(self) -> None:
        self.is_write_paused = True

    def resume_writing(self) -> None:
        self.is_write_paused = False
        self._stalled_seconds = 0
        self._unsent_bytes = 0

    def write_at_once(self, at_once: bool) -> None:
        """Chooses whether each write goes out at once.

        Otherwise uvloop does all writes together, at the end of its iteration. That is
        cheaper when there are many, but keeps a single client waiting.
        """
        self.writes_at_once = at_once
        # With TLS, a limit of 0 would leave writing paused for good.
        if self._scope["scheme"] == "http":
            self.transport.set_write_buffer_limits(0 if at_once else None)

    def tick(self) -> None:
        """Called once a second."""
        unsent = self.transport.get_write_buffer_size()
        is_stalled = 0 < self._unsent_bytes <= unsent
        self._stalled_seconds = self._stalled_seconds + 1 if is_stalled else 0
        self._unsent_bytes = unsent
        if self._stalled_seconds >= server_settings().client_timeout_seconds:
            self.transport.abort()
        elif unsent or not (self.is_closing or self.is_idle()):
            self._idle_seconds = 0
        else:
            self._idle_seconds += 1
            limit = _LINGER_SECONDS if self.is_closing else IDLE_SECONDS
            if self.state.is_stopping and self.transport.is_closing():
                # TLS would wait half a minute for an idle client to confirm the close.
                self.transport.abort()
            elif self._idle_seconds >= limit:
                self.transport.close()

    def stalled_bytes(self) -> int:
        """The bytes of replies that wait for a client who has stopped reading."""
        return self._unsent_bytes if self._stalled_seconds else 0

    def close_gracefully(self) -> None:
        """Send what is buffered, and discard whatever the client still sends.

        Closing a socket that has unread input resets the connection, and the client
        may then lose the end of its reply.
        """
        if self.is_closing or self.transport.is_closing():
            return
        self.is_closing = True
        self._idle_seconds = 0
        if self.transport.can_write_eof() and not self.has_eof:
            self.transport.resume_reading()
            self.transport.write_eof()
        else:
            self.transport.close()

    def make_scope(
        self, version: str, method: bytes, target: bytes, headers: HeaderList
    ) -> Scope:
        raw_path, _, query = target.partition(b"?")
        if root_path := self.state.root_path:
            # A proxy has removed this prefix. ASGI wants it back in the path.
            raw_path = root_path.encode() + raw_path
        path = raw_path.decode(errors="replace")
        return {
            **self._scope,
            "http_version": version,
            "method": method.decode(),
            "path": urllib.parse.unquote(path) if "%" in path else path,
            "raw_path": raw_path,
            "query_string": query,
            "headers": headers,
        }
