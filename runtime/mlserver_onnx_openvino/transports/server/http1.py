"""HTTP/1.1 connections. httptools parses the requests."""

import http
from collections import deque

import httptools
import orjson
from starlette.types import Message, Scope

from .connection import Connection, HeaderList, ServerState
from .exchange import Exchange

LONGEST_HEAD_BYTES = 1024 * 1024
# Reading pauses while the application leaves this much of a body unread.
_UNREAD_BYTES = 1024 * 1024
_STATUS_LINES = {
    status.value: b"HTTP/1.1 %d %b" % (status.value, status.phrase.encode())
    for status in http.HTTPStatus
}
_WITHOUT_BODY = (204, 304)


class Http1Connection(Connection):
    """Answers requests one at a time, in order. The `on_` methods are the parser's."""

    def __init__(self, state: ServerState) -> None:
        super().__init__(state)
        self._parser = httptools.HttpRequestParser(self)
        # The first is being answered. Any others were pipelined, and wait for it.
        self._exchanges: deque[Http1Exchange] = deque()
        # The one whose body is arriving. It may have been answered already.
        self._incoming: Http1Exchange | None = None
        # Received since the parser last completed a head or a piece of a body.
        self._unparsed_bytes = 0
        self._is_read_paused = self._is_broken = False

    def feed(self, data: bytes | memoryview) -> None:
        self._unparsed_bytes += len(data)
        while data and not self._is_broken:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                self._reject(400, f"the request is not valid HTTP: {error}")
        if self._unparsed_bytes > LONGEST_HEAD_BYTES and not self._is_broken:
            limit = f"the limit of {LONGEST_HEAD_BYTES} bytes"
            self._reject(431, f"the request's line and headers are over {limit}")

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: HeaderList = []
        self._expects_continue = False

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if (
            self._incoming is None
        ):  # Otherwise it is a trailer, which ASGI has no use for.
            name = name.lower()
            self._headers.append((name, value.rstrip()))
            if name == b"expect":
                self._expects_continue = value.lower() == b"100-continue"

    def on_headers_complete(self) -> None:
        parser, target = self._parser, self._target
        self._unparsed_bytes = 0
        if parser.should_upgrade():
            return
        if target.startswith(b"http"):  # The absolute form, as proxies are sent it.
            url = httptools.parse_url(target)
            target = (url.path or b"/") + b"?" + (url.query or b"")
        version = parser.get_http_version()
        scope = self.make_scope(version, parser.get_method(), target, self._headers)
        keep_alive = version == "1.1" and parser.should_keep_alive()
        self._incoming = Http1Exchange(self, scope, keep_alive, self._expects_continue)
        self._exchanges.append(self._incoming)
        if len(self._exchanges) == 1:
            self._incoming.start()
        else:
            self.update_reading()

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if self._incoming and not self._incoming.is_finished:
            self._incoming.add_body(data)
            if self._incoming.buffered_bytes > _UNREAD_BYTES:
                self.update_reading()

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.end_body()
            self._incoming = None

    def update_reading(self) -> None:
        """Pause reading while what has been read has to wait, and resume after."""
        exchanges = self._exchanges
        pause = len(exchanges) > 1 or bool(
            exchanges and exchanges[0].buffered_bytes > _UNREAD_BYTES
        )
        if pause != self._is_read_paused and not self.is_closing:
            self._is_read_paused = pause
            (self.transport.pause_reading if pause else self.transport.resume_reading)()

    def on_response_complete(self, keep_alive: bool) -> None:
        self._exchanges.popleft()
        if not keep_alive:
            self._exchanges.clear()
            self.close_gracefully()
        elif self._exchanges:
            self._exchanges[0].start()
        if self._is_read_paused:
            self.update_reading()

    def is_idle(self) -> bool:
        return not self._exchanges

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
        """The request's head without its Upgrade header, for a new parser to read.

        A server may ignore that header. But the parser takes the upgrade for granted,
        and stops before the body.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version()
        if method == b"CONNECT":
            self._reject(405, "CONNECT is not supported")
        self._parser = httptools.HttpRequestParser(self)
        fields = [
            b"%b: %b\r\n" % pair for pair in self._headers if pair[0] != b"upgrade"
        ]
        line = b"%b %b HTTP/%b" % (method, self._target, version.encode())
        return b"%b\r\n%b\r\n" % (line, b"".join(fields))

    def _reject(self, status: int, message: str) -> None:
        """Give up on input that cannot be parsed. Earlier requests are served."""
        self._is_broken, partial = True, self._incoming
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
    def __init__(
        self,
        connection: Http1Connection,
        scope: Scope,
        keep_alive: bool,
        expects_continue: bool,
    ) -> None:
        super().__init__(connection, scope)
        self._connection, self.keep_alive = connection, keep_alive
        self._expects_continue = expects_continue

    async def send(self, message: Message) -> None:
        connection = self._connection
        if message["type"] == "http.response.start":
            self._start = message
            return
        while connection.is_write_paused and not self.is_finished:
            await self._wait()
        if self.is_finished or connection.transport.is_closing():
            return
        body, is_last = message.get("body", b""), not message.get("more_body")
        parts = [] if self.is_head_sent else [self._take_head()]
        if self._is_chunked:
            parts += [b"%x\r\n" % len(body), body, b"\r\n"] if body else []
            parts += [b"0\r\n\r\n"] if is_last else []
        elif self._has_body:
            parts.append(body)
            if self._bytes_left is not None:
                self._bytes_left -= len(body)
                # The client would take surplus bytes for the next request's reply.
                if self._bytes_left < 0 or (is_last and self._bytes_left):
                    raise RuntimeError("the body does not match its Content-Length")
        connection.transport.writelines(parts)
        if is_last:
            self._finish()
            connection.on_response_complete(self.keep_alive)

    def _take_head(self) -> bytes:
        """Choose how the end of the body is marked, and return the head."""
        status, headers = self._start["status"], self._start.get("headers", ())
        fields = dict(headers)
        length = fields.get(b"content-length")
        self._bytes_left = None if length is None else int(length)
        self._has_body = self.scope["method"] != "HEAD" and status not in _WITHOUT_BODY
        # For HTTP/1.0, which has no chunks, closing the connection marks the end.
        self._is_chunked = (
            length is None and self._has_body and self.scope["http_version"] == "1.1"
        )
        if self._is_chunked and b"transfer-encoding" not in fields:
            headers = [*headers, (b"transfer-encoding", b"chunked")]
        # A client that was never told to continue may or may not send its body.
        is_undecided = self._expects_continue and not self.has_whole_body
        if fields.get(b"connection") == b"close":
            self.keep_alive = False
        elif is_undecided or not self.keep_alive:
            self.keep_alive, headers = False, [*headers, (b"connection", b"close")]
        head = _head(status, headers, self._state.date)
        self.is_head_sent, self._expects_continue = True, False
        if self._state.access_log:
            self._log_access()
        return head

    def _on_consumed(self, size: int) -> None:
        if size > _UNREAD_BYTES:
            self._connection.update_reading()
        elif self._expects_continue and not size:
            self._expects_continue = False
            self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _abort(self) -> None:
        self._connection.on_response_complete(keep_alive=False)


def _head(status: int, headers: HeaderList, date: bytes) -> bytes:
    line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status
    head = b"\r\n".join([line, b"date: " + date, *map(b": ".join, headers), b"\r\n"])
    # One pass over the whole head is far cheaper than a search in each header.
    if not head.count(b"\r") == head.count(b"\n") == len(headers) + 3:
        raise ValueError("a response header holds a line break")
    return head
