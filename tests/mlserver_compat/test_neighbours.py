"""What MLServer gives keeps working, for our models and for those beside them."""

import gzip
import json

import numpy as np
import pytest
from mlserver.grpc import dataplane_pb2 as pb
from mlserver.grpc import model_repository_pb2 as old_pb
from mlserver.grpc.model_repository_pb2_grpc import ModelRepositoryServiceStub

from tests.support import v2

BODY = v2.plain(x=np.array([[2]], np.float32))


def test_a_scikit_learn_model_behaves_as_before(server):
    path = "/v2/models/line/infer"
    headers = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
    zipped = gzip.compress(json.dumps(BODY).encode())
    for reply in (
        server.post(path, json=BODY),
        server.post(path, data=zipped, headers=headers),
    ):
        assert v2.read(reply)["predict"].tolist() == [[pytest.approx(5)]]
    assert server.post(path, json={}).status_code == 422
    assert server.post(f"{path}:raw", json=BODY).status_code == 404
    with server.channel() as channel:
        request = pb.ModelInferRequest(model_name="line")
        contents = {"fp32_contents": [2]}
        request.inputs.add(name="x", datatype="FP32", shape=[1, 1], contents=contents)
        (output,) = v2.stub(channel).ModelInfer(request).outputs
    assert output.contents.fp64_contents == [pytest.approx(5)]


def test_a_subclass_s_own_predict_is_used(server):
    reply = server.post("/v2/models/subclass/infer", json=BODY | {"id": "日本"})
    assert v2.read(reply) == {"renamed": [[3]]}


def test_cloudevents_headers_are_mlserver_s(server):
    def events(model):
        reply = server.post(f"/v2/models/{model}/infer", json=BODY | {"id": "one"})
        headers = reply.headers.lower_items()
        return {k: v.replace(model, "M") for k, v in headers if k.startswith("ce-")}

    assert events("add")["ce-id"] == "one"
    assert events("add") == events("line")


def test_openapi_pages(server):
    assert (
        "/v2/models/add/infer" in server.get("/v2/models/add/docs/dataplane.json").text
    )
    assert server.get("/v2/docs").ok


def test_another_runtime_s_events_and_own_route(server):
    body = v2.plain(n=np.array([3], np.int32))
    reply = server.post("/v2/models/count/infer_stream", json=body)
    events = [
        json.loads(e.removeprefix("data: ")) for e in reply.text.split("\n\n")[:-1]
    ]
    assert [event["outputs"][0]["data"] for event in events] == [[0], [1], [2]]
    assert server.post("/own/route", json=[1, 2]).json() == 3


def test_the_repository_service_under_both_of_its_names(server):
    with server.channel() as channel:
        stub, old = v2.stub(channel), ModelRepositoryServiceStub(channel)

        def ready():
            index = stub.RepositoryIndex(pb.RepositoryIndexRequest(ready=True))
            return {model.name for model in index.models}

        stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name="line"))
        assert "line" not in ready()
        old.RepositoryModelLoad(old_pb.RepositoryModelLoadRequest(model_name="line"))
        assert "line" in ready()
    assert (
        server.metric("grpc_server_handled_total", grpc_method="RepositoryIndex") >= 2
    )
