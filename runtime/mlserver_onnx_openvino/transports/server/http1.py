"""HTTP/1.1 connections. httptools parses the requests."""

import asyncio
import http
from collections import deque
from typing import cast

import httptools
import orjson
from starlette.types import Message

from ...config.server_settings import server_settings
from ..half_close import HalfClosedTransport, has_hung_up
from .connection import Connection, HeaderList, ServerState
from .exchange import Exchange

MAX_HEAD_BYTES = 1024 * 1024
# Reading pauses while the application leaves this much of a body unread.
_UNREAD_BYTES = 1024 * 1024
_STATUS_LINES = {
    status.value: b"HTTP/1.1 %d %b" % (status.value, status.phrase.encode())
    for status in http.HTTPStatus
}
# Up to this size, copying a body behind its head is cheaper than writing both.
_JOINED_BYTES = 16 * 1024
_WITHOUT_BODY = (204, 304)


class _BadHead(Exception):
    """Stops the parser, from one of its callbacks."""


class Http1Connection(Connection):
    """Answers requests one at a time, in order. The `on_` methods are the parser's."""

    def __init__(self, state: ServerState) -> None:
        super().__init__(state)
        self._parser = httptools.HttpRequestParser(self)
        # The head that is arriving.
        self._target = b""
        self._headers: HeaderList = []
        # The first exchange is being answered. Any others were pipelined, and wait for
        # it.
        self._exchanges: deque[Http1Exchange] = deque()
        # This is the exchange whose body is arriving. It may have been answered
        # already.
        self._incoming: Http1Exchange | None = None
        # This counts the bytes since the parser last completed a head or a piece of a
        # body.
        self._unparsed_bytes = 0
        self._head_seconds = 0
        self._is_read_paused = False
        self._is_broken = False
        self._reads_to_end = False

    def feed(self, data: bytes | memoryview) -> None:
        self._unparsed_bytes += len(data)
        while data and not self._is_broken:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__
                cause = cause if isinstance(cause, _BadHead) else error
                self._reject(400, f"the request is not valid HTTP: {cause}")
        if self._unparsed_bytes > MAX_HEAD_BYTES and not self._is_broken:
            limit = f"the limit of {MAX_HEAD_BYTES} bytes"
            self._reject(431, f"the request's line and headers are over {limit}")

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        target = self._target
        self._unparsed_bytes = 0
        self._head_seconds = 0
        if parser.should_upgrade():
            return
        if target[:1] == b"h":  # The absolute form, which clients send to proxies.
            url = httptools.parse_url(target)
            target = (url.path or b"/") + b"?" + (url.query or b"")
        version = parser.get_http_version()
        hosts = [name for name, _ in self._headers].count(b"host")
        if hosts > 1 or (not hosts and version == "1.1"):
            raise _BadHead(f"expected one Host header, got {hosts}")
        scope = self.make_scope(version, parser.get_method(), target, self._headers)
        # Any trailers go to this new list, and are dropped with it.
        self._headers = []
        exchange = Http1Exchange(self, scope)
        self._incoming = exchange
        if version != "1.1" or not parser.should_keep_alive():
            exchange.keep_alive = False
        self._exchanges.append(exchange)
        if len(self._exchanges) == 1:
            exchange.start()
        else:
            self.update_reading()

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        exchange = self._incoming
        if exchange and not exchange.is_finished:
            exchange.add_body(data)
            if exchange.buffered_bytes > _UNREAD_BYTES:
                self.update_reading()

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        if self._incoming:
            self._incoming.end_body()
            self._incoming = None
            self._target = b""
            self._headers = []

    def update_reading(self) -> None:
        """Pause reading while what has been read has to wait, and resume after."""
        exchanges = self._exchanges
        pause = len(exchanges) > 1 or bool(
            exchanges and exchanges[0].buffered_bytes > _UNREAD_BYTES
        )
        if pause != self._is_read_paused and not (
            self.is_closing or self._reads_to_end
        ):
            self._is_read_paused = pause
            if pause:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def on_response_complete(self, keep_alive: bool) -> None:
        self._exchanges.popleft()
        if not keep_alive:
            self._exchanges.clear()
            self.close_gracefully()
        elif self._exchanges:
            self._exchanges[0].start()
        if self._is_read_paused:
            self.update_reading()

    def tick(self) -> None:
        super().tick()
        if self._is_read_paused and not self.is_closing and has_hung_up(self.transport):
            # All that the client sent is in the socket's buffer, and its EOF comes
            # after that.
            self._is_read_paused = False
            self._reads_to_end = True
            self.transport.resume_reading()
        # Each byte of a head resets the idle time, so the idle limit alone would never
        # end a client that trickles.
        if self._unparsed_bytes and not (self._incoming or self._exchanges):
            self._head_seconds += 1
            limit = server_settings().head_timeout_seconds
            if self._head_seconds > limit and not self.is_closing:
                self._reject(408, f"the request's headers took more than {limit:g} s")

    def is_idle(self) -> bool:
        return not self._exchanges

    def awaits_client(self) -> bool:
        is_answering = self._exchanges and self._exchanges[0].has_whole_body
        return not (is_answering or self.transport.get_write_buffer_size())

    def eof_received(self) -> bool:
        """Returns True to keep the connection open, for the replies to complete
        requests.
        """
        exchanges = self._exchanges
        if exchanges and exchanges[-1] is self._incoming:
            exchanges.pop().disconnect()
        if self.is_closing or not (exchanges and self.transport.can_write_eof()):
            return False
        exchanges[-1].keep_alive = False
        self.has_eof = True
        stand_in = HalfClosedTransport(
            self.transport, lambda: not exchanges or exchanges[0].is_head_sent
        )
        self.transport = cast(asyncio.Transport, stand_in)
        return True

    def shutdown(self) -> None:
        if self._exchanges:
            self._exchanges[-1].keep_alive = False
        elif not self.is_closing:
            self.transport.close()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._exchanges:
            self._exchanges[0].wake()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        while self._exchanges:
            self._exchanges.pop().disconnect()
        # The parser refers back to us, and would keep both alive until the next GC.
        del self._parser

    def _decline_upgrade(self) -> bytes:
        """Returns the request's head without its Upgrade header, for a new parser to
        read.

        A server may ignore that header. But the parser assumes that the upgrade
        happens, and stops before the body.
        """
        method = self._parser.get_method()
        version = self._parser.get_http_version()
        if method == b"CONNECT":
            self._reject(405, "CONNECT is not supported")
        self._parser = httptools.HttpRequestParser(self)
        fields = [
            b"%b: %b\r\n" % pair for pair in self._headers if pair[0] != b"upgrade"
        ]
        line = b"%b %b HTTP/%b" % (method, self._target, version.encode())
        self._target = b""
        self._headers = []
        return b"%b\r\n%b\r\n" % (line, b"".join(fields))

    def _reject(self, status: int, message: str) -> None:
        """Give up on input that cannot be parsed. Earlier requests are served."""
        self._is_broken = True
        partial = self._incoming
        if partial and not partial.is_finished:
            self._exchanges.pop().disconnect()
        if self._exchanges:
            self._exchanges[-1].keep_alive = False
            return
        if not (partial and partial.is_head_sent):
            body = orjson.dumps({"error": message})
            headers = [
                (b"content-type", b"application/json"),
                (b"connection", b"close"),
            ]
            headers.append((b"content-length", b"%d" % len(body)))
            self.transport.write(_head(status, headers, self.state.date) + body)
        self.close_gracefully()


class Http1Exchange(Exchange):
    _connection: Http1Connection
    keep_alive = True
    _has_continued = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        connection = self._connection
        while connection.is_write_paused and not self.is_finished:
            await self._wait()
        if self.is_finished or connection.transport.is_closing():
            return
        body = message.get("body", b"")
        is_last = not message.get("more_body")
        head = b"" if self.is_head_sent else self._make_head()
        if self._bytes_left is not None:
            self._bytes_left -= len(body)
            # The client would take surplus bytes for the reply to its next request.
            if self._bytes_left and (is_last or self._bytes_left < 0):
                raise RuntimeError("the body does not match its Content-Length")
        else:
            body = self._frame(body, is_last)
        self.is_head_sent = True
        is_alone = len(self._state.tasks) == 1
        if is_alone != connection.writes_at_once:
            connection.write_at_once(is_alone)
        if len(body) <= _JOINED_BYTES:
            connection.transport.write(head + body)
        else:
            connection.transport.writelines((head, body))
        if is_last:
            self._finish()
            connection.on_response_complete(self.keep_alive)

    def _make_head(self) -> bytes:
        """Choose how the end of the body is marked, and return the head."""
        status = self._start["status"]
        headers = self._start.get("headers", ())
        fields = dict(headers)
        self._has_body = status not in _WITHOUT_BODY and self.scope["method"] != "HEAD"
        if self._has_body and b"content-length" in fields:
            self._bytes_left: int | None = int(fields[b"content-length"])
        else:
            self._bytes_left = None
            if self._is_chunked() and b"transfer-encoding" not in fields:
                headers = [*headers, (b"transfer-encoding", b"chunked")]
        if fields.get(b"connection") == b"close":
            self.keep_alive = False
        elif not self.keep_alive or (
            not self.has_whole_body and self._awaits_continue()
        ):
            # A client that was never told to continue may or may not send its body.
            self.keep_alive = False
            headers = [*headers, (b"connection", b"close")]
        if self._state.access_log:
            self._log_access()
        return _head(status, headers, self._state.date)

    def _is_chunked(self) -> bool:
        """HTTP/1.0 has no chunks. There, closing the connection marks the end."""
        return self._has_body and self.scope["http_version"] == "1.1"

    def _frame(self, body: bytes, is_last: bool) -> bytes:
        """A part of a body whose length is not declared, as it goes on the wire."""
        if not self._is_chunked():
            return body if self._has_body else b""
        chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
        return chunk + b"0\r\n\r\n" if is_last else chunk

    def _awaits_continue(self) -> bool:
        return not (self._has_continued or self.is_head_sent) and any(
            name == b"expect" and value.strip().lower() == b"100-continue"
            for name, value in self.scope["headers"]
        )

    def _want_more(self) -> None:
        self._connection.update_reading()
        if not self.has_whole_body and self._awaits_continue():
            self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._has_continued = True

    def _on_body_read(self) -> None:
        # Only a connection that is being read shows that its client has left.
        self._connection.update_reading()

    def _abort(self) -> None:
        self._connection.on_response_complete(keep_alive=False)


def _head(status: int, headers: HeaderList, date: bytes) -> bytes:
    line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status
    head = b"\r\n".join([line, b"date: " + date, *map(b": ".join, headers), b"\r\n"])
    # One pass over the whole head is far cheaper than a search in each header.
    if not head.count(b"\r") == head.count(b"\n") == len(headers) + 3:
        raise ValueError("a response header holds a line break")
    return head
