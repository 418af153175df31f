import ngh2
import pytest

from tests.support.http2 import Http2Client
from tests.support.server import eventually


@pytest.fixture
def client(app):
    with Http2Client(app.port) as made:
        yield made


def echo(client, body=b"fine"):
    return client.call(body, "/echo", {}).body


def test_a_held_stream_does_not_hold_the_others(app, client):
    held = client.start("/held", {})
    client.send(held, b"first", end=True)
    assert echo(client, bytes(20 << 20)) == bytes(20 << 20)
    app.go.set()
    assert client.reply(held).body == b"first"


def test_each_request_has_its_own_scope(app, client):
    client.call(b"", "/a?b", {"x": "1"})
    first = app.scope
    first["headers"].clear()
    client.call(b"", "/a?b", {"x": "1"})
    assert app.scope["headers"] == [(b"x", b"1"), (b"host", b"test")]
    client.call(b"", "/c", {"x": "2"})
    assert (first["path"], first["query_string"]) == ("/a", b"b")
    assert (app.scope["path"], app.scope["headers"][0]) == ("/c", (b"x", b"2"))


def test_an_application_s_fault_ends_only_its_stream(client):
    assert client.call(b"", "/crash", {}).headers[":status"] == "500"
    assert client.call(b"", "/broken", {}).reset_code == ngh2.ErrorCode.INTERNAL_ERROR
    assert echo(client) == b"fine"


def test_a_reset_reaches_the_application(app, client):
    stream = client.start("/wait", {}, end=True)
    eventually(lambda: app.seen)
    client.cancel(stream)
    eventually(lambda: app.seen == ["waiting", "http.disconnect"])


def test_thousands_of_cancelled_calls_do_not_end_the_connection(client):
    for _ in range(3000):
        client.cancel(client.start("/wait", {}))
    assert echo(client) == b"fine"
    assert not client.events(ngh2.GoAwayReceived)


def test_a_body_that_nobody_reads_stays_with_the_client(app, client):
    stream, size = client.start("/held", {}), 32 << 20
    client.send(stream, bytes(size), end=True)
    for _ in range(50):
        client.ping()
    assert client.h2.queued_body_size(stream) > size / 2
    assert echo(client) == b"fine"
    app.go.set()
    assert len(client.reply(stream).body) == size


def test_a_reply_that_nobody_reads_stays_with_the_application(app, client):
    stream = client.start("/flood", {}, end=True)
    eventually(lambda: app.seen)
    app.settle()
    assert len(app.seen) < 8
    client.read_until(lambda: len(client.replies[stream].body) > 4 << 20)


def test_the_rest_of_a_refused_body_is_discarded(client):
    stream = client.start("/refuse", {})
    client.send(stream, bytes(32 << 20), end=True)
    assert client.reply(stream).headers[":status"] == "413"
    while client.h2.queued_body_size(stream):
        client.ping()
    assert echo(client) == b"fine"


def test_junk_ends_only_its_own_connection(app, client):
    with Http2Client(app.port) as other:
        other.flush()
        other.socket.sendall(b"\0\0\1\1\4\0\0\0\2\xff")
        other.read_until(lambda: other.events(ngh2.GoAwayReceived))
    assert echo(client) == b"fine"


def test_stopping_sends_goaway_twice_and_finishes_the_stream(app, client):
    held = client.start("/held", {})
    client.send(held, b"last", end=True)
    eventually(lambda: app.seen)
    stopped = app.stop(30)
    client.read_until(lambda: len(client.events(ngh2.GoAwayReceived)) == 2)
    goaways = client.events(ngh2.GoAwayReceived)
    assert [(g.last_stream_id, g.error_code) for g in goaways] == [
        (2**31 - 1, 0),
        (held, 0),
    ]
    assert not stopped.done()
    app.go.set()
    assert client.reply(held).body == b"last"
    stopped.result(30)
