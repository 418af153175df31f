"""HTTP/2 connections. ngh2 does the framing, HPACK and flow control."""

import asyncio
import contextlib
import socket
from collections.abc import Iterable

import ngh2
from starlette.types import Message, Scope

from ...config.server_settings import server_settings
from .connection import Connection, HeaderList, ServerState
from .exchange import Exchange

# A stream's window is shut while the application leaves this much of its body unread.
_STREAM_WINDOW_BYTES = 4 * 1024 * 1024
# The connection's window is wide open, so that no stalled stream can block the others.
_CONNECTION_WINDOW_BYTES = 2**31 - 1
_SETTINGS = {
    ngh2.Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
    ngh2.Setting.MAX_FRAME_SIZE: 256 * 1024,
    # Well above the default `max_queue`, so that one channel can fill a model's queue.
    ngh2.Setting.MAX_CONCURRENT_STREAMS: 4096,
}
# A proxy puts many callers on one connection, and each missed deadline resets a stream.
# By default, the library would drop them all beyond 33 resets a second.
_BURST_AND_RATE = (100_000, 10_000)
_CONFIGURATION = ngh2.Configuration(
    stream_reset_rate_limit=_BURST_AND_RATE,
    glitch_rate_limit=_BURST_AND_RATE,
)
# `send` waits while this much of a response has not reached the socket's buffer.
_UNSENT_BYTES = 256 * 1024
# How long a client gets to confirm that it has seen the first GOAWAY.
_GOAWAY_SECONDS = 1
_HTTP1_ONLY = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade"}
_EXTENSIONS: dict[str, object] = {"http.response.trailers": {}}


class Http2Connection(Connection):
    """Gives each stream a task of its own."""

    def __init__(self, state: ServerState) -> None:
        super().__init__(state)
        self.h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.h2.initiate_connection(_SETTINGS)
        self.h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._streams: dict[int, Http2Exchange] = {}
        # These are the streams whose `send` waits for the client to read.
        self.blocked: set[Http2Exchange] = set()
        self._is_flush_due = False
        self._is_going_away = False
        self._last_headers: object = None
        # This counts how long we have waited for the client's preface. It is None once
        # that has come.
        self._preface_seconds: int | None = 0
        # For each complete response that is not all sent: how many bytes are left, and
        # for how many seconds that has not changed.
        self._unread: dict[int, tuple[int, int]] = {}
        # The number of streams whose response is not complete.
        self.unanswered = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.write_at_once(True)  # `flush_soon` does the combining here.
        # These connections never time out, so TCP has to notice a client that is gone.
        with contextlib.suppress(OSError):
            client_socket = transport.get_extra_info("socket")
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)

    def feed(self, data: bytes | memoryview) -> None:
        try:
            self.h2.receive_data(data)
        except ngh2.NGH2Error:
            self.transport.close()
            return
        if events := self.h2.events():
            self._preface_seconds = None
            self._handle(events)
        if self.h2.want_write:
            self.flush()

    def flush_soon(self) -> None:
        """Schedules a write, which all responses of one iteration of the event loop
        share.
        """
        if not self._is_flush_due:
            self._is_flush_due = True
            self.loop.call_soon(self.flush)

    def set_window(self, stream_id: int, size: int) -> None:
        """With a size of 0, the client may only use up the credit that it has."""
        with contextlib.suppress(ngh2.NGH2Error):  # The stream may have closed.
            self.h2.set_local_window_size(size, stream_id=stream_id)
        self.flush_soon()

    def tick(self) -> None:
        """A client can also leave a reply unread by keeping its window shut."""
        super().tick()
        if self._preface_seconds is not None:
            self._preface_seconds += 1
            if self._preface_seconds > server_settings().head_timeout_seconds:
                self.transport.abort()
        unsent = {
            stream_id: self.h2.queued_body_size(stream_id)
            for stream_id, stream in self._streams.items()
            if stream.is_finished
        }
        unread = {}
        for stream_id, size in unsent.items():
            if size:
                size_before, seconds = self._unread.get(stream_id, (size + 1, 0))
                is_stalled = size >= size_before
                unread[stream_id] = size, seconds + 1 if is_stalled else 0
        self._unread = unread
        for stream_id, (_, seconds) in self._unread.items():
            if seconds >= server_settings().client_timeout_seconds:
                self.reset(stream_id)

    def stalled_bytes(self) -> int:
        in_streams = sum(size for size, seconds in self._unread.values() if seconds)
        return super().stalled_bytes() + in_streams

    def reset(self, stream_id: int) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self.h2.reset_stream(stream_id, ngh2.ErrorCode.INTERNAL_ERROR)
        self.flush_soon()

    def is_idle(self) -> bool:
        return False  # gRPC clients keep their channels open for good.

    def awaits_client(self) -> bool:
        return not self._streams

    def shutdown(self) -> None:
        """Send GOAWAY twice, as RFC 9113 advises, so that no request is lost.

        The first tells the client to start no more streams. The second follows after a
        round trip, and names the last stream that will be answered.
        """
        with contextlib.suppress(ngh2.NGH2Error):
            self._is_going_away = True
            self.h2.send_shutdown_notice()
            self.flush()
            self.h2.ping()
            self.flush()
        self.loop.call_later(_GOAWAY_SECONDS, self._send_last_goaway)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._disconnect_all()

    def _send_last_goaway(self) -> None:
        if self._is_going_away:
            self._is_going_away = False
            with contextlib.suppress(ngh2.NGH2Error):
                self.h2.send_goaway()
            self.flush_soon()

    def flush(self) -> None:
        self._is_flush_due = False
        if self.is_closing or self.transport.is_closing():
            return
        try:
            while not self.is_write_paused and (
                data := self.h2.data_to_send(_UNSENT_BYTES)
            ):
                self.transport.write(data)
        except ngh2.NGH2Error:
            self.transport.close()
            return
        self._handle(self.h2.events())
        while self.blocked:
            self.blocked.pop().wake()

    def _handle(self, events: Iterable[ngh2.Event]) -> None:
        for event in events:
            if type(event) is ngh2.DataReceived:
                self._streams[event.stream_id].on_data(event)
            elif type(event) is ngh2.RequestReceived:
                self._on_request(event)
            elif type(event) is ngh2.StreamClosed:
                if stream := self._streams.pop(event.stream_id, None):
                    stream.disconnect()
            elif type(event) is ngh2.TrailersReceived:
                self._streams[event.stream_id].end_body()
            elif type(event) is ngh2.PingAcknowledged:
                self._send_last_goaway()
            elif type(event) is ngh2.ConnectionClosed:
                self.close_gracefully()
                self._disconnect_all()

    def _on_request(self, event: ngh2.RequestReceived) -> None:
        # A client's requests often have the same headers as the one before.
        if event.headers != self._last_headers:
            self._last_scope = self._scope_of(event)
            self._last_headers = event.headers
        scope = {**self._last_scope, "headers": self._last_scope["headers"].copy()}
        stream = Http2Exchange(self, scope, event.stream_id)
        self._streams[event.stream_id] = stream
        stream.has_whole_body = event.end_stream
        self.unanswered += 1
        stream.start()

    def _scope_of(self, event: ngh2.RequestReceived) -> Scope:
        # The library has checked that the pseudo-headers are valid.
        pseudo = {}
        headers = []
        for pair in event.headers:
            if pair[0][:1] == b":":
                pseudo[pair[0]] = pair[1]
            else:
                headers.append(pair)
        if authority := pseudo.get(b":authority"):
            headers.append((b"host", authority))
        method = pseudo[b":method"]
        target = pseudo.get(b":path", b"")
        return {
            **self.make_scope("2", method, target, headers),
            "extensions": _EXTENSIONS,
        }

    def _disconnect_all(self) -> None:
        while self._streams:
            self._streams.popitem()[1].disconnect()


class Http2Exchange(Exchange):
    _connection: Http2Connection
    _is_window_shut = False

    def __init__(
        self, connection: Http2Connection, scope: Scope, stream_id: int
    ) -> None:
        super().__init__(connection, scope)
        self._id = stream_id
        self._trailers: HeaderList = []

    def on_data(self, event: ngh2.DataReceived) -> None:
        if self.is_finished:
            return
        self.has_whole_body = event.end_stream
        self.add_body(event.data)
        if self.buffered_bytes > _STREAM_WINDOW_BYTES and not self._is_window_shut:
            self._is_window_shut = True
            self._connection.set_window(self._id, 0)

    async def send(self, message: Message) -> None:
        kind = message["type"]
        connection = self._connection
        if kind == "http.response.start":
            self._start = message
            return
        try:
            if kind == "http.response.trailers":
                self._trailers += message.get("headers", ())
                if not (self.is_finished or message.get("more_trailers")):
                    connection.h2.send_trailers(self._id, self._trailers)
                    self._finish()
            else:
                while self.is_head_sent and self._is_congested():
                    connection.blocked.add(self)
                    await self._wait()
                self._send_body(message)
        except ngh2.NGH2Error:
            # The stream or the connection has failed, and its event has yet to come.
            self.disconnect()
        if connection.unanswered:
            connection.flush_soon()
        else:
            connection.flush()  # There is no other response to share the write with.

    def _is_congested(self) -> bool:
        unsent = self._connection.h2.queued_body_size(self._id)
        return unsent > _UNSENT_BYTES and not self.is_finished

    def _send_body(self, message: Message) -> None:
        if self.is_finished:
            return
        h2 = self._connection.h2
        start = self._start
        body = b"" if self.scope["method"] == "HEAD" else message.get("body", b"")
        is_last = not (message.get("more_body") or start.get("trailers"))
        # A response without a body is a single frame. gRPC requires that of its errors.
        ends_with_head = is_last and not (body or self.is_head_sent)
        if not self.is_head_sent:
            headers = [(b":status", b"%d" % start["status"])]
            for pair in start.get("headers", ()):
                if pair[0] not in _HTTP1_ONLY:
                    headers.append(pair)
            h2.send_response(self._id, headers, end_stream=ends_with_head)
            self.is_head_sent = True
            if self._state.access_log:
                self._log_access()
        if not ends_with_head:
            h2.send_data(self._id, body, end_stream=is_last)
        if is_last:
            self._finish()

    def _finish(self) -> None:
        super()._finish()
        self._connection.unanswered -= 1
        if self._is_window_shut:
            self._want_more()  # The rest of the body is discarded as it arrives.

    def _want_more(self) -> None:
        if self._is_window_shut:
            self._is_window_shut = False
            self._connection.set_window(self._id, _STREAM_WINDOW_BYTES)

    def _abort(self) -> None:
        self._connection.blocked.discard(self)
        self._connection.reset(self._id)
