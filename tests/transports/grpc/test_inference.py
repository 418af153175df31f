import base64
import gzip

import grpc
import numpy as np
import pytest
from mlserver.grpc import dataplane_pb2 as pb
from numpy.testing import assert_array_equal

from tests.support import v2

X = np.array([[1, 3, 2]], np.float32)
STREAM = gzip.compress(X.tobytes())


@pytest.fixture
def stub(server):
    with server.channel() as channel:
        yield v2.stub(channel)


def typed(model="add", x=X, **contents):
    request = pb.ModelInferRequest(model_name=model)
    request.inputs.add(**v2.head("x", x), contents=pb.InferTensorContents(**contents))
    return request


@pytest.mark.parametrize("rows", [1, 20_000])
def test_typed_contents(stub, rows):
    x = np.tile(X, (rows, 1))
    response = stub.ModelInfer(typed(x=x, fp32_contents=x.ravel()))
    assert response.model_version == "v10"
    assert_array_equal(response.outputs[0].contents.fp32_contents, x.ravel() + 10)


@pytest.mark.parametrize(
    "chunk", [STREAM, base64.b64encode(STREAM)], ids=["gzip", "base64"]
)
@pytest.mark.parametrize(("model", "expected"), [("add", X + 10), ("double", X * 2)])
def test_np_gzip_for_us_and_for_another_runtime(stub, chunk, model, expected):
    request = typed(model, bytes_contents=[chunk])
    request.parameters["content_type"].string_param = "np_gzip"
    (output,) = stub.ModelInfer(request).outputs
    (reply_chunk,) = output.contents.bytes_contents
    assert (output.datatype, output.shape) == ("FP32", [1, 3])
    assert gzip.decompress(reply_chunk) == expected.tobytes()


def test_np_gzip_in_raw_contents(stub):
    request = v2.grpc_request("add", x=X)
    request.raw_input_contents[0] = STREAM
    request.parameters["content_type"].string_param = "np_gzip"
    (raw,) = stub.ModelInfer(request).raw_output_contents
    assert gzip.decompress(raw) == (X + 10).tobytes()


@pytest.mark.parametrize(
    ("request_", "code", "message"),
    [
        (typed(fp32_contents=[1]), "INVALID_ARGUMENT", "expected 3 values"),
        (typed(int_contents=[1, 2, 3]), "INVALID_ARGUMENT", "FP32 in fp32_contents"),
        (typed("nobody"), "NOT_FOUND", "nobody"),
        (
            typed(x=np.broadcast_to(X, (10**6, 3))),
            "RESOURCE_EXHAUSTED",
            "MAX_REQUEST_BYTES",
        ),
    ],
    ids=["count", "field", "model", "size"],
)
def test_errors(stub, request_, code, message):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request_)
    assert caught.value.code().name == code
    assert message in caught.value.details()


def test_a_stream_answers_each_request(stub):
    requests = [typed(fp32_contents=[value] * 3) for value in (1, 2)]
    responses = stub.ModelStreamInfer(iter(requests))
    assert [r.outputs[0].contents.fp32_contents[0] for r in responses] == [11, 12]


def test_metadata_and_readiness(stub):
    metadata = stub.ModelMetadata(pb.ModelMetadataRequest(name="add"))
    assert metadata.versions == ["v9", "v10"]
    assert metadata.parameters["openvino_nodes"].int64_param == 1
    assert stub.ModelReady(pb.ModelReadyRequest(name="add", version="v9")).ready
    assert not stub.ModelReady(pb.ModelReadyRequest(name="nobody")).ready
