import codecs
import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.support import v2
from tests.support.http2 import Http2Client
from tests.support.server import PROJECT

ADD = "/v2/models/add/infer"
X = np.array([[1, 3, 2]], np.float32)
BODY = json.dumps(v2.plain(x=X)).encode()
EXTREMES = {f"in_{datatype}": v2.extremes(datatype) for datatype in v2.DATATYPES}


def with_input(**fields):
    return {"inputs": [v2.plain(x=X)["inputs"][0] | fields]}


def test_the_example_model_reads_a_seven(server):
    pixels = np.asarray(Image.open(PROJECT / "examples/digits/seven.png"), np.float32)
    body = v2.zipped(**{"input-0": pixels.reshape(1, 28, 28, 1)})
    scores = v2.read(server.post("/v2/models/mnist/infer", json=body))["output"]
    assert scores.argmax() == 7
    assert scores.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "request_",
    [
        {"json": v2.plain(**EXTREMES)},
        {"json": v2.zipped(**EXTREMES)},
        v2.framed(**EXTREMES),
    ],
    ids=["json", "np_gzip", "binary"],
)
def test_every_datatype_is_exact(server, request_):
    outputs = v2.read(server.post("/v2/models/echo/infer", **request_))
    for datatype in v2.DATATYPES:
        assert_array_equal(
            outputs[f"out_{datatype}"], v2.extremes(datatype), strict=True
        )


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (BODY, {}),
        (BODY, {"Content-Type": "application/x-www-form-urlencoded"}),
        (codecs.BOM_UTF8 + BODY, {}),
        (BODY.replace(b"FP32", b"fp32"), {}),
        (json.dumps(with_input(shape=[1.0, 3.0])), {}),
        (json.dumps(with_input(data=[[1, 3, 2]], parameters=None) | {"id": None}), {}),
        (gzip.compress(BODY), {"Content-Encoding": "gzip"}),
        (zlib.compress(BODY), {"Content-Encoding": "deflate"}),
    ],
    ids=["no type", "curl -d", "BOM", "fp32", "1.0", "nested", "gzip", "deflate"],
)
def test_requests_as_people_send_them(server, body, headers):
    assert_array_equal(
        v2.read(server.post(ADD, data=body, headers=headers))["y"], X + 10
    )


def test_a_body_without_json_is_the_one_input(server):
    digits = np.zeros((2, 28, 28, 1), np.float32).tobytes()
    reply = server.post(
        "/v2/models/mnist/infer", data=digits, headers={v2.HEADER_LENGTH: "0"}
    )
    assert reply.headers["Content-Type"] == "application/octet-stream"
    assert v2.read(reply)["output"].shape == (2, 10)


def test_nan_and_infinities_travel_as_python_writes_them(server):
    odd = np.array([[np.nan, np.inf, -np.inf]], np.float32)
    reply = server.post(ADD, data=json.dumps(v2.plain(x=odd)))
    assert_array_equal(v2.read(reply)["y"], odd)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            with_input(shape=[3]),
            "input 'x' of model 'add': expected shape [-1, -1], got [3]",
        ),
        (with_input(shape=[-7, 2]), "input 'x': expected a shape of whole numbers"),
        (with_input(shape=[2, 3]), "expected 6 values for shape [2, 3], got 3"),
        (with_input(datatype="FP64"), "expected datatype FP32, got FP64"),
        (with_input(name="z"), "expected inputs ['x'], got ['z']"),
        (with_input(data=[1, None, 2]), "expected numbers for FP32, got null"),
        (with_input(data=[1, "1", 2]), "expected numbers for FP32, got '1'"),
        (with_input(data=[1, 1e39, 2]), "within the range of FP32"),
        (with_input(data=[1, 1.9, 2], datatype="INT32"), "expected whole numbers"),
        (with_input(parameters={"content_type": "zip"}), "expected a content_type"),
        ({"inputs": with_input()["inputs"] * 2}, "given twice"),
        (with_input() | {"outputs": [{"name": "z"}]}, "expected outputs among ['y']"),
        ({}, 'expected a list "inputs"'),
    ],
)
def test_bad_input_is_named(server, body, message):
    reply = server.post(ADD, json=body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/models/nobody/infer", 404),
        ("/v2/models/add/versions/v1/infer", 404),
        ("/v2/models/add/predict", 404),
        ("/v2/health/live", 405),
        (ADD, 400),
        ("/infer:raw", 400),
    ],
)
def test_errors_are_json(server, path, status):
    reply = server.post(path, data=b"{")
    assert reply.status_code == status
    assert reply.json()["error"]


@pytest.mark.parametrize("extra", [-1, 1])
def test_too_few_or_too_many_binary_bytes(server, extra):
    request = v2.framed(x=X)
    request["data"] = (request["data"] + b"0")[: len(request["data"]) + extra]
    assert "expected 12 bytes" in server.post(ADD, **request).json()["error"]


def test_concurrent_callers_get_their_own_rows_encoding_and_id(server):
    def call(number):
        x = np.full((1 + number % 3, 2), number, np.float32)
        body = (v2.plain, v2.zipped)[number % 2](x=x) | {"id": str(number)}
        reply = server.post(ADD, json=body)
        assert reply.json()["id"] == str(number)
        assert ("np_gzip" in reply.text) == number % 2
        assert_array_equal(v2.read(reply)["y"], x + 10, strict=True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(100)))


def test_only_the_outputs_asked_for_come_back_each_in_its_own_form(server):
    outputs = [
        {"name": "out_INT8", "parameters": {"content_type": "np_gzip"}},
        {"name": "out_BOOL", "parameters": {"binary_data": True}},
    ]
    body = v2.plain(**EXTREMES) | {"outputs": outputs}
    reply = server.post("/v2/models/echo/infer", json=body)
    assert reply.headers["Content-Type"] == "application/octet-stream"
    assert (
        reply.content.count(b"np_gzip") == reply.content.count(b"binary_data_size") == 1
    )
    assert list(v2.read(reply)) == ["out_INT8", "out_BOOL"]


def test_classification(server):
    body = v2.plain(x=X) | {
        "outputs": [{"name": "y", "parameters": {"classification": 2}}]
    }
    classes = v2.read(server.post(ADD, json=body))["y"]
    assert classes.tolist() == [[b"13.000000:1:dog", "12.000000:2:été".encode()]]


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [("gzip", "gzip"), ("gzip;q=0, deflate", "deflate"), ("br", None)],
)
def test_replies_are_compressed_as_the_client_allows(server, accepted, coding):
    x = np.zeros((100, 300), np.float32)
    reply = server.post(ADD, json=v2.plain(x=x), headers={"Accept-Encoding": accepted})
    assert reply.headers.get("Content-Encoding") == coding
    assert_array_equal(v2.read(reply)["y"], x + 10)


def test_versions_and_metadata(server):
    assert (
        v2.read(server.post("/v2/models/add/versions/v9/infer", data=BODY))["y"][0, 0]
        == 10
    )
    metadata = server.get("/v2/models/add").json()
    assert metadata["versions"] == ["v9", "v10"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}]
    assert metadata["parameters"]["provider"] == "OpenVINOExecutionProvider"


def test_health(server):
    assert server.get("/v2/health/live").json() == {"live": True}
    assert server.get("/v2/health/ready").json() == {"ready": True}
    assert server.get("/v2/models/add/ready").json() == {"name": "add", "ready": True}


@pytest.mark.parametrize(("model", "expected"), [("add", 12), ("line", 5)])
@pytest.mark.parametrize("rows", [1, 100_000])
def test_a_client_that_offers_an_upgrade_to_http2_is_answered(
    server, model, expected, rows
):
    upgrade = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAEAAEAAAAIAAAAAAAMAAAAAAAQBAAAAAAUAAEAA",
    }
    body = v2.plain(x=np.full((rows, 1), 2, np.float32))
    for _ in range(2):
        reply = server.post(f"/v2/models/{model}/infer", json=body, headers=upgrade)
        (output,) = v2.read(reply).values()
        assert_allclose(output, np.full((rows, 1), expected))


@pytest.mark.parametrize("mode", ["fast"])
def test_rest_over_http2(server):
    with Http2Client(server.port) as client:
        assert_array_equal(v2.read_body(client.call(BODY, ADD, {}).body)["y"], X + 10)
        live = client.start("/v2/health/live", {}, "GET", end=True)
        assert client.reply(live).body == b'{"live":true}'
