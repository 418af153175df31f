"""Unusual models on a real server, as their callers see them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from mlserver.grpc import dataplane_pb2 as pb
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support import graphs, v2
from tests.support.graphs import chain, floats, graph, longs, model, node, tensor
from tests.support.server import Server

F = np.float32


def with_optional_inputs():
    """y = x * gain + offset, where gain has a default and offset may be absent."""
    branches = {
        "then_branch": graph(
            [node("OptionalGetElement", "offset", "held"), node("Add", "h held", "z")],
            [],
            [tensor("z")],
        ),
        "else_branch": graph([node("Identity", "h", "z")], [], [tensor("z")]),
    }
    held = helper.make_tensor_type_proto(TensorProto.FLOAT, [1])
    return model(
        [
            node("Mul", "x gain", "scaled"),
            node("Relu", "scaled", "h"),
            node("OptionalHasElement", "offset", "is_sent"),
            node("If", "is_sent", "y", **branches),
        ],
        [
            tensor("gain", shape=[1]),
            tensor("x"),
            helper.make_value_info("offset", helper.make_optional_type_proto(held)),
        ],
        [tensor("y")],
        gain=floats(2),
    )


MODELS = {
    "optional": with_optional_inputs(),
    "gain": model(
        [node("Mul", "x gain", "y")],
        [tensor("x"), tensor("gain", shape=[1])],
        [tensor("y")],
        gain=floats(2),
    ),
    "pairs": model(
        [node("Transpose", "b", "t"), node("MatMul", "a t", "y")],
        [tensor(name, shape=["sequence", 2]) for name in "ab"],
        [tensor("y", shape=["sequence", "sequence"])],
    ),
    "pixels": chain(
        [
            node("ReduceMax", "x", "largest"),
            node("Greater", "largest byte", "is_wide"),
            node("Where", "is_wide word byte", "scale"),
            node("Div", "x scale", "y"),
        ],
        byte=F(255),
        word=F(65535),
    ),
    "labelled": model(
        [node("Neg", "x", "y"), node("Tile", "x twice", "wide")],
        [tensor("x", shape=["n", "k"])],
        [tensor("y", shape=["n", "k"]), tensor("wide", shape=["n", "j"])],
        twice=longs(1, 2),
    ),
    "titled": graphs.adder(0, ["n", 3]),
}


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, onnx_model in MODELS.items():
        graphs.save(root / name, onnx_model)
    for name in ("pixels", "gain"):
        graphs.save_settings(root / name, {"threads": 1}, max_batch_size=8)
    (root / "labelled/labels.txt").write_bytes(b"cat\rdog\rbird\r")
    (root / "titled/labels.txt").write_text("label\ncat\ndog\nbird\n")
    with Server(root, openvino_poll_seconds=0) as server:
        yield server.wait()


def infer(server, name, **inputs):
    url = f"{server.url}/v2/models/{name}/infer"
    return v2.read(requests.post(url, json=v2.plain(**inputs), timeout=60))["y"]


def test_optional_inputs_may_be_sent_or_left_out(own_server):
    x = floats(1, 2)
    for sent, expected in [
        ({}, [2, 4]),
        ({"gain": floats(10)}, [10, 20]),
        ({"offset": floats(1)}, [3, 5]),
        ({"gain": floats(3), "offset": floats(1)}, [4, 7]),
    ]:
        assert_array_equal(infer(own_server, "optional", x=x, **sent), expected)
    flat = own_server.post("/v2/models/optional/generate", json={"x": 1, "gain": 5})
    assert flat.json()["y"] == 5


def test_the_metadata_shows_optional_inputs_after_the_others(own_server):
    inputs = own_server.get("/v2/models/optional").json()["inputs"]
    shown = [(i["name"], (i.get("parameters") or {}).get("optional")) for i in inputs]
    assert shown == [("x", None), ("gain", True), ("offset", True)]
    with own_server.channel() as channel:
        reply = v2.stub(channel).ModelMetadata(pb.ModelMetadataRequest(name="optional"))
    assert [i.parameters["optional"].bool_param for i in reply.inputs] == [0, 1, 1]


def test_one_caller_s_optional_input_does_not_reach_another(own_server):
    def ask(number):
        sent = {"gain": floats(number)} if number % 2 else {}
        return infer(own_server, "gain", x=floats(1), **sent).item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(64))) == [n if n % 2 else 2 for n in range(64)]
    assert (
        own_server.get("/v2/models/gain").json()["parameters"]["provider"] == OPENVINO
    )


def test_dimensions_of_one_name_may_differ_where_the_graph_allows(own_server):
    a, b = floats([1, 2]), np.arange(10, dtype=F).reshape(5, 2)
    assert_array_equal(infer(own_server, "pairs", a=a, b=b), a @ b.T)
    assert not own_server.metric("openvino_fallbacks_total", model="pairs")


def test_a_statistic_of_the_whole_input_is_each_caller_s_own(own_server):
    def ask(value):
        return infer(own_server, "pixels", x=np.full((1, 4), value, F)).max()

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, [255, 60000] * 32))
    assert_allclose(answers, [1, 60000 / 65535] * 32, rtol=1e-6)
    assert "'pixels' is served unbatched" in own_server.log


def test_labels_apply_only_to_an_output_of_their_width(own_server):
    def classes(name, *outputs, x):
        asked = [{"name": o, "parameters": {"classification": 1}} for o in outputs]
        reply = own_server.post(
            f"/v2/models/{name}/infer", json=v2.plain(x=x) | {"outputs": asked}
        )
        return [array.item().decode() for array in v2.read(reply).values()]

    x = floats([2, 1, 3])
    assert classes("labelled", "y", "wide", x=x) == ["-1.000000:1:dog", "3.000000:2"]
    assert classes("labelled", "y", x=x[:, :2]) == ["-1.000000:1"]
    assert classes("titled", "y", x=x) == ["3.000000:2"]
    assert "'titled': labels.txt is not used, as its 4 lines fit no" in own_server.log
