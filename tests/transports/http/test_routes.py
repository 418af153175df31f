"""`infer:raw`, `metadata:raw` and `generate`, around a user's pipeline."""

import json

import numpy as np
import pytest

from tests.support import probe, v2

X = np.array([[5]], np.float32)


def test_metadata_shows_the_pipeline_and_raw_metadata_the_graph(server):
    assert server.get("/v2/models/probe").json()["inputs"][0]["name"] == "text_input"
    assert (
        server.get("/v2/models/probe/metadata:raw").json()["inputs"][0]["name"] == "x"
    )
    assert server.get("/v2/models/add/versions/v9/metadata:raw").json()["name"] == "add"


def test_every_form_of_raw_skips_the_pipeline(server):
    path = "/v2/models/probe/infer"
    replies = [
        server.post(f"{path}:raw", json=v2.plain(x=X)),
        server.post(f"{path}:raw", **v2.framed(x=X)),
        server.post(path, json=v2.plain(x=X) | {"parameters": {"raw": True}}),
    ]
    assert [v2.read(reply) for reply in replies] == [{"y": 6}] * 3
    request = v2.grpc_request("probe", x=X)
    request.parameters["raw"].bool_param = True
    with server.channel() as channel:
        assert v2.grpc_read(v2.stub(channel).ModelInfer(request)) == {"y": 6}
    assert "'add', 'count'" in server.post("/infer:raw", json={}).json()["error"]


def test_the_pipeline_runs_on_every_transport(server):
    reply = server.post("/v2/models/probe/infer", json=v2.plain(text_input=probe.TEXT))
    assert v2.read(reply) == probe.over_grpc(server) == {"text_output": b"4!"}


def test_generate_is_flat(server):
    reply = probe.over_rest(server, id="7", max_tokens=3)
    assert reply.json() == {"id": "7", "model_name": "probe", "text_output": "4!"}
    reply = server.post(
        "/v2/models/add/versions/v9/generate", json={"parameters": {"x": [1, 2]}}
    )
    assert (reply.json()["model_version"], reply.json()["y"]) == ("v9", [10, 11])


@pytest.mark.parametrize(
    ("path", "body", "key"),
    [
        ("generate_stream", {"x": 5}, "y"),
        ("generate_stream", v2.plain(x=X), "outputs"),
        ("infer_stream", v2.plain(x=X), "outputs"),
    ],
)
def test_a_stream_is_one_event(server, path, body, key):
    reply = server.post(f"/v2/models/add/{path}", json=body)
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    event, end = reply.text.split("\n\n")
    assert "15" in str(json.loads(event.removeprefix("data: "))[key])
    assert end == ""


def test_generate_still_takes_v2(server):
    assert v2.read(server.post("/v2/models/add/generate", json=v2.plain(x=X))) == {
        "y": 15
    }


def test_a_pipeline_may_refuse(server):
    reply = probe.over_rest(server, refuse=True)
    assert (reply.status_code, reply.json()["error"]) == (400, "refused as asked")
