"""HTTP/1.1 as clients speak it. The replies are read by Python's own `http.client`."""

import contextlib
import http.client
import io
import itertools
import socket
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlserver_onnx_openvino.transports.server import connection as connections
from tests.support.server import eventually
from tests.support.strategies import with_bytes_changed

UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n"


class Reader(io.BufferedReader):
    """Stays open when `http.client` is done with a reply, and lets the socket close."""

    def __init__(self, connection):
        super().__init__(socket.SocketIO(connection, "rb"))

    def close(self):
        pass


class Client:
    def __init__(self, app):
        self.socket = socket.create_connection(("127.0.0.1", app.port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.send = self.socket.sendall
        # One reader for all replies, as it may have buffered the start of the next.
        self._reader = Reader(self.socket)

    def makefile(self, *_):
        return self._reader

    def head(self, method="POST"):
        reply = http.client.HTTPResponse(self, method=method)
        reply.begin()
        return reply

    def reply(self, method="POST"):
        reply = self.head(method)
        return reply.status, reply.read()

    def is_closed(self):
        return self._reader.read(1) == b""


@pytest.fixture
def client(app):
    made = Client(app)
    with made.socket:
        yield made


def post(body=b"", path=b"/echo", headers=b"", length=None):
    head = b"POST %b HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n"
    return head % (path, headers, len(body) if length is None else length) + body


def chunked(body, headers=b""):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in (body[:2], body[2:]) if c)
    head = (
        b"POST /echo HTTP/1.1\r\nHost: x\r\n%bTransfer-Encoding: chunked\r\n\r\n"
        % headers
    )
    return head + chunks + b"0\r\nX-Trailer: 1\r\n\r\n"


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.binary(max_size=20), st.booleans(), st.sampled_from([b"", UPGRADE])
        ),
        min_size=1,
        max_size=4,
    ),
    st.lists(st.integers(0, 400), max_size=5),
)
def test_pipelined_requests_are_answered_in_order_however_they_are_cut(app, sent, cuts):
    data = b"".join(
        (chunked if is_chunked else post)(body, headers=headers)
        for body, is_chunked, headers in sent
    )
    client = Client(app)
    with client.socket:
        for start, end in itertools.pairwise([0, *sorted(cuts), None]):
            client.send(data[start:end])
            time.sleep(0.001)
        assert [client.reply() for _ in sent] == [(200, body) for body, *_ in sent]
    assert b"x-trailer" not in dict(app.scope["headers"])


@settings(max_examples=60)
@given(with_bytes_changed(post(b"body", headers=UPGRADE)))
def test_a_damaged_request_harms_no_other(app, caplog, data):
    damaged, other = Client(app), Client(app)
    with damaged.socket, other.socket:
        damaged.send(data)
        other.send(post(b"fine"))
        assert other.reply() == (200, b"fine")
    assert not caplog.records


def test_the_scope(app, client):
    client.send(
        post(path=b"http://x/a%20%C3%A9?q=%20", headers=b"X-A: 1\r\nx-a: 2\r\n")
    )
    assert client.head().headers["Date"].endswith("GMT")
    scope = app.scope
    assert (scope["path"], scope["raw_path"]) == ("/a é", b"/a%20%C3%A9")
    assert (scope["method"], scope["query_string"]) == ("POST", b"q=%20")
    assert scope["headers"][1:3] == [(b"x-a", b"1"), (b"x-a", b"2")]
    assert scope["client"] == client.socket.getsockname()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"not http\r\n\r\n", 400),
        (post(b"abc", headers=b"Transfer-Encoding: chunked\r\n"), 400),
        (post(b"abc", headers=b"Content-Length: 2\r\n"), 400),
        (chunked(b"abc").replace(b"\r\n2\r\n", b"\r\nz\r\n"), 400),
        (b"GET /echo HTTP/1.1\r\n\r\n", 400),
        (post(headers=b"Host: y\r\n"), 400),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 405),
        (post(headers=b"X: %b\r\n" % (b"x" * (2 << 20))), 431),
    ],
    ids=[
        "junk",
        "two framings",
        "two lengths",
        "chunk size",
        "no host",
        "two hosts",
        "connect",
        "long head",
    ],
)
def test_what_cannot_be_read_is_refused_and_ends_the_connection(client, data, status):
    client.send(data)
    got, body = client.reply()
    assert (got, body[:9]) == (status, b'{"error":')
    assert client.is_closed()


def test_a_request_before_junk_still_gets_its_answer(client):
    client.send(post(b"first") + b"junk\r\n\r\n")
    assert client.reply() == (200, b"first")
    assert client.is_closed()


def test_a_reply_without_a_length_is_chunked_or_ends_the_connection(client):
    client.send(post(path=b"/parts") + b"HEAD /parts HTTP/1.1\r\nHost: x\r\n\r\n")
    assert [client.reply(), client.reply("HEAD")] == [(200, b"abc"), (200, b"")]
    client.send(b"GET /parts HTTP/1.0\r\n\r\n")
    assert client.reply() == (200, b"abc")
    assert client.is_closed()


@pytest.mark.parametrize("path", [b"/crash", b"/inject", b"/long"])
def test_an_application_s_fault_is_a_500_and_keeps_the_connection(client, caplog, path):
    client.send(post(path=path) + post(b"next"))
    assert [client.reply()[0], client.reply()] == [500, (200, b"next")]
    assert "Traceback" in caplog.text


def test_a_reply_that_breaks_off_does_not_look_complete(client):
    client.send(post(path=b"/broken"))
    with pytest.raises(http.client.IncompleteRead):
        client.reply()


def test_a_client_is_told_to_continue_only_if_its_body_is_wanted(client):
    expect = b"Expect: 100-Continue\r\n"
    client.send(post(headers=expect, length=2))
    assert client.socket.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.send(b"ok")
    assert client.reply() == (200, b"ok")
    client.send(post(path=b"/refuse", headers=expect, length=2))
    assert client.reply() == (413, b"no")
    assert client.is_closed()


@pytest.mark.parametrize("headers", [b"", b"Connection: close\r\n"])
def test_an_early_refusal_reaches_a_client_that_goes_on_sending(client, headers):
    client.send(post(bytes(32 << 20), b"/refuse", headers))
    assert client.reply() == (413, b"no")
    client.send(post(b"next"))
    assert client.is_closed() if headers else client.reply() == (200, b"next")


def test_a_disconnect_reaches_the_application_after_a_whole_body(app, client):
    client.send(post(b"all", b"/wait"))
    eventually(lambda: app.seen)
    client.socket.close()
    eventually(lambda: app.seen == ["waiting", "http.disconnect"])


@pytest.mark.parametrize(
    "data",
    [post(bytes((1 << 20) + 1), b"/held/work"), post(b"a", b"/held/work") * 2],
    ids=["a large body", "a second request"],
)
def test_a_disconnect_is_noticed_after_reading_was_paused(app, client, data):
    sending = threading.Thread(target=client.send, args=[data])
    sending.start()
    eventually(
        lambda: any(not each.transport.is_reading() for each in list(app.connections))
    )
    app.go.set()
    sending.join()
    eventually(lambda: "waiting" in app.seen)
    client.socket.close()
    eventually(lambda: "cancelled" in app.seen, 10)


def test_a_body_that_nobody_reads_stays_with_the_client(app, client):
    data, sent = memoryview(post(bytes(64 << 20), b"/held")), 0
    client.socket.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while sent < len(data):
            sent += client.socket.send(data[sent:])
            app.settle()
    assert sent < len(data) / 2
    app.go.set()
    client.socket.settimeout(30)
    client.send(data[sent:])
    assert client.reply() == (200, bytes(64 << 20))


def test_a_reply_that_nobody_reads_stays_with_the_application(app, client):
    client.send(post(path=b"/flood"))
    eventually(lambda: app.seen)
    app.settle()
    assert len(app.seen) < 128
    assert client.reply() == (200, bytes(64 << 20))


def test_only_an_idle_connection_times_out(app, client, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 1)
    half_a_head = Client(app)
    with half_a_head.socket:
        client.send(post(b"slow", b"/held"))
        half_a_head.send(b"POST /echo HT")
        assert half_a_head.is_closed()
    app.go.set()
    assert client.reply() == (200, b"slow")


def test_stopping_finishes_the_request_in_flight(app, client):
    idle = Client(app)
    with idle.socket:
        client.send(post(b"last", b"/held"))
        eventually(lambda: app.seen)
        stopped = app.stop(30)
        assert idle.is_closed()
    app.go.set()
    reply = client.head()
    assert (reply.read(), reply.headers["Connection"]) == (b"last", "close")
    stopped.result(30)


def test_a_client_that_shuts_its_sending_side_gets_all_its_replies(app, client):
    client.send(post(b"slow", b"/held") + post(b"next"))
    client.socket.shutdown(socket.SHUT_WR)
    eventually(lambda: app.seen)
    app.go.set()
    assert [client.reply(), client.reply()] == [(200, b"slow"), (200, b"next")]
    assert client.is_closed()


def test_the_byte_that_tests_a_silent_client_is_part_of_its_reply(app, client):
    client.send(post(b"slow", b"/held"))
    client.socket.shutdown(socket.SHUT_WR)
    assert client.socket.recv(9, socket.MSG_PEEK) == b"H"
    app.go.set()
    assert client.reply() == (200, b"slow")
