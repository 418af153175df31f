import urllib.parse

import grpc
import numpy as np
import pytest

from tests.support import probe, v2
from tests.support.server import eventually

ADD = "/v2/models/add/infer"
X = np.array([[5]], np.float32)


def lines(server, identifier):
    mark = f"[request id: {identifier}]"
    return [line for line in server.log.splitlines() if mark in line]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"id": "body", "parameters": {"id": "parameter"}}, "body"),
        ({"parameters": {"id": "parameter"}}, "parameter"),
        ({}, "header"),
    ],
)
def test_the_first_id_wins(server, fields, expected):
    reply = server.post(
        ADD, json=v2.plain(x=X) | fields, headers={"X-Request-Id": "header"}
    )
    assert reply.json()["id"] == reply.headers["X-Request-Id"] == expected
    (line,) = [line for line in lines(server, expected) if "model=" in line]
    assert "model='add' version=v10 status=200 queued=" in line


@pytest.mark.parametrize(
    "identifier", ["日本", "a\r\nSet-Cookie: b", " padded ", "%s %d"]
)
def test_any_id_is_safe(server, identifier):
    reply = server.post(ADD, json=v2.plain(x=X) | {"id": identifier})
    assert reply.json()["id"] == identifier
    assert urllib.parse.unquote(reply.headers["X-Request-Id"]) == identifier
    assert lines(server, repr(identifier)[1:-1])
    request = v2.grpc_request("add", x=X)
    request.id = identifier
    with server.channel() as channel:
        response, call = v2.stub(channel).ModelInfer.with_call(request)
    assert response.id == identifier
    assert (
        dict(call.trailing_metadata())["x-request-id"] == reply.headers["X-Request-Id"]
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (ADD, '{"id": "ID", "inputs": [31337'),
        (
            ADD,
            '{"inputs": [{"name":"x","datatype":"INT8","shape":[1],"data":[31337]}], '
            '"id": "ID"}',
        ),
        ("/v2/models/nobody/infer", '{"id": "ID"}'),
    ],
)
def test_failures_are_logged_with_the_id_and_without_data(server, path, body):
    identifier = f"failure{len(body)}"
    reply = server.post(path, data=body.replace("ID", identifier))
    assert reply.json()["id"] == reply.headers["X-Request-Id"] == identifier
    (line,) = eventually(
        lambda: [x for x in lines(server, identifier) if "error=" in x]
    )
    assert "31337" not in line


def test_a_grpc_failure_carries_the_id_of_its_metadata(server):
    with server.channel() as channel, pytest.raises(grpc.RpcError) as caught:
        v2.stub(channel).ModelInfer(
            v2.grpc_request("add", z=X), metadata=[("x-request-id", "meta")]
        )
    assert dict(caught.value.trailing_metadata())["x-request-id"] == "meta"
    assert "status=400" in lines(server, "meta")[0]


def test_a_pipeline_s_own_lines_and_its_traceback_carry_the_id(server):
    reply = probe.over_rest(server, id="crash", crash=True)
    assert (reply.status_code, reply.json()["id"]) == (500, "crash")
    assert "Traceback" not in reply.text
    text = "\n".join(lines(server, "crash"))
    assert "preprocessing" in text
    assert "ZeroDivisionError: crashed as asked" in text
