"""Clients that stall hold no place in a queue, and no memory for long."""

import contextlib
import functools
import io
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support import graphs, stalls, v2
from tests.support.graphs import chain, longs, node
from tests.support.http2 import Http2Client, framed
from tests.support.server import Server, eventually
from tests.support.traffic import amount

LIMIT = 8 << 20
# `wide` turns this into 8 MB, which is more than the buffers of a socket take.
ROW = np.ones((1, 4000), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory, mode):
    root = tmp_path_factory.mktemp("stalls")
    graphs.save(root / "m", graphs.adder(1))
    graphs.save_settings(root / "m", {"max_queue": 2, "threads": 1})
    graphs.save(root / "wide", chain([node("Tile", "x by", "y")], by=longs(1, 500)))
    if mode == "fast":
        mean = [node("GlobalAveragePool", "x", "mean"), node("Flatten", "mean", "y")]
        graphs.save(root / "image", chain(mean, ["n", 3, 224, 224]))
        graphs.save_settings(
            root / "image", {"pipeline": {"type": "image_classification"}}
        )
    settings = {"max_request_bytes": LIMIT, "client_timeout_seconds": 3, "server": mode}
    ours = {f"openvino_{k}": v for k, v in settings.items()}
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 160))
    with Server(root, popen={"preexec_fn": limit}, **ours) as server:
        yield server.wait()


def held_bytes(server):
    return server.metric("openvino_held_bytes")


def test_stalled_uploads_leave_the_queue_free_and_time_out(server):
    request = stalls.http_request("m", x=np.ones((1, 100_000), np.float32))
    other_route = (
        b"POST /v2/repository/index HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
    )
    uploads = [stalls.send_part(server, d) for d in [request[:-1]] * 4 + [other_route]]
    half_a_head = stalls.send_part(server, request[:30])
    half_a_preface = stalls.send_part(server, b"PRI ")
    eventually(lambda: held_bytes(server) > 1_600_000)
    assert amount(server) == 1
    for connection in uploads:
        reply = stalls.read_to_end(connection)
        assert reply.startswith(b"HTTP/1.1 408") and b"nothing for 3 s" in reply
    assert stalls.read_to_end(half_a_head)[:12] in (b"", b"HTTP/1.1 408")
    assert b"HTTP/1.1 200" not in stalls.read_to_end(half_a_preface)
    assert held_bytes(server) == 0


def is_answered(port):
    with (
        socket.create_connection(("127.0.0.1", port), timeout=8) as probe,
        contextlib.suppress(ConnectionError),
    ):
        probe.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
        return probe.recv(1)
    return False


def test_idle_connections_keep_no_caller_out(server):
    process = psutil.Process(server.process.pid)
    assert process.rlimit(resource.RLIMIT_NOFILE)[0] == 160
    # The models' files take more than what a share for connections would leave.
    assert process.num_fds() > 160 / 4
    with contextlib.ExitStack() as idle:
        for port in [server.port] * 300 + [server.metrics_port] * 300:
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        # Until both ports have accepted all of these, a new one may be shed with them.
        for port in (server.port, server.metrics_port):
            eventually(functools.partial(is_answered, port), seconds=8)
        server.http.close()
        assert server.get("/v2/health/live").ok


def test_replies_that_are_never_read_are_bounded_and_dropped(server):
    before, request = server.connections(), stalls.http_request("wide", x=ROW)
    connections = [stalls.send_part(server, request) for _ in range(20)]
    eventually(
        lambda: server.metric("openvino_inference_seconds_count", model="wide") >= 20
    )
    assert 0 < held_bytes(server) <= 4 * LIMIT + 20 * 2 * ROW.nbytes
    assert amount(server) == 1
    reply = eventually(lambda: server.post("/v2/models/wide/infer", **v2.framed(x=ROW)))
    assert v2.read(reply)["y"].sum() == 2_000_000
    eventually(lambda: held_bytes(server) == 0 and server.connections() <= before + 1)
    assert max(len(stalls.read_to_end(c)) for c in connections) < 8_000_000


def test_a_grpc_reply_is_charged_until_it_is_read(server, mode):
    message = framed(v2.grpc_request("wide", x=ROW).SerializeToString())
    with Http2Client(server.grpc_port) as client:
        client.ping()
        unread = client.start()
        client.send(unread, message, end=True)
        eventually(lambda: held_bytes(server) >= 8_000_000)
        if mode == "fast":
            unfinished = client.start()
            client.send(unfinished, message[:-1])
            eventually(lambda: held_bytes(server) == 0)
            assert client.reply(unread).reset_code
            assert "nothing for 3 s" in client.reply(unfinished).headers["grpc-message"]
        else:
            assert len(client.reply(unread).body) > 8_000_000
    eventually(lambda: held_bytes(server) == 0)


@pytest.mark.parametrize("mode", ["fast"], indirect=True)
def test_tiny_pictures_do_not_pile_up_as_tensors(server):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    request = v2.framed(image=np.array([file.getvalue()] * 32, object))
    before, peak = server.memory(), 0
    with ThreadPoolExecutor(24) as pool:
        path = "/v2/models/image/infer"
        replies = [pool.submit(server.post, path, **request) for _ in range(24)]
        while not all(reply.done() for reply in replies):
            peak = max(peak, server.memory() - before)
    assert [reply.result().status_code for reply in replies] == [200] * 24
    # The tensors of all requests together take 462 MB.
    assert peak < 250e6
