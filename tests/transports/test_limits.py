import gzip
import json
import socket

import grpc
import numpy as np
import pytest

from tests.support import stalls, v2
from tests.support.shared_server import LIMIT

SETTING = "MLSERVER_OPENVINO_MAX_REQUEST_BYTES"
ADD = "/v2/models/add/infer"
X = np.ones((1, 1), np.float32)


@pytest.mark.parametrize("path", [ADD, "/v2/models/line/infer", "/v2/repository/index"])
@pytest.mark.parametrize("form", ["whole", "chunked", "gzip"])
def test_the_limit_covers_every_route(server, path, form):
    megabyte = b" " * (1 << 20)
    request = {
        "whole": {"data": megabyte * 9},
        "chunked": {"data": iter([megabyte] * 9)},
        "gzip": {
            "data": gzip.compress(megabyte) * 1000,
            "headers": {"Content-Encoding": "gzip"},
        },
    }[form]
    reply = server.post(path, **request)
    assert reply.status_code == 413
    assert f"{LIMIT} bytes ({SETTING})" in reply.json()["error"]
    assert server.post(ADD, json=v2.plain(x=X)).ok


def test_a_small_bomb_for_another_runtime_is_refused_every_time(server):
    bomb, headers = gzip.compress(bytes(LIMIT + 1)), {"Content-Encoding": "gzip"}
    for _ in range(10):
        reply = server.post(
            "/v2/models/line/infer", data=bomb, headers=headers, timeout=20
        )
        assert reply.status_code == 413


def test_an_encoding_that_we_lack_gets_415(server):
    reply = server.post(ADD, data=b"x", headers={"Content-Encoding": "br"})
    assert (reply.status_code, reply.headers["Accept-Encoding"]) == (
        415,
        "gzip, deflate",
    )


def test_a_client_may_shut_its_sending_side(server):
    connection = stalls.send_part(server, stalls.http_request("add", x=X))
    connection.shutdown(socket.SHUT_WR)
    assert stalls.read_to_end(connection).startswith(b"HTTP/1.1 200 OK")


def test_tensors_count_together(server):
    half = np.zeros((LIMIT // 8 + 1, 1), np.float32)
    assert server.post(ADD, json=v2.zipped(x=half)).ok
    reply = server.post(ADD, json=v2.zipped(x=half, z=half))
    assert (reply.status_code, SETTING in reply.text) == (413, True)


def test_grpc_has_the_same_limit(server):
    request = v2.grpc_request("line", x=np.zeros((LIMIT // 4, 1), np.float32))
    with (
        server.channel() as channel,
        pytest.raises(grpc.RpcError, match=SETTING) as caught,
    ):
        v2.stub(channel).ModelInfer(request)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            json.dumps({"inputs": [v2.head("x", X) | {"shape": [1] * 33}]}),
            "limit of 32",
        ),
        (json.dumps({"inputs": [{"name": "x"}] * 1025}), "limit of 1024"),
        ('{"parameters": {"a": %s}}' % ("[" * 40 + "]" * 40), "limit of 32 levels"),
        ('{"parameters": %s}' % ("[" * 10**5 + "]" * 10**5), "depth limit"),
    ],
    ids=["rank", "tensors", "nesting", "deep nesting"],
)
def test_other_limits_are_named(server, body, message):
    reply = server.post(ADD, data=body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]
