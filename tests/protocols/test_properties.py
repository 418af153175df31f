"""Valid input round-trips, and any other is the caller's error."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlserver.grpc import dataplane_pb2 as pb
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.config.model_info import ModelInfo, ModelKind
from mlserver_onnx_openvino.core.errors import InvalidRequest, TooLarge
from mlserver_onnx_openvino.core.messages import CPU, InferResult, Placement
from mlserver_onnx_openvino.core.tensors import Signature, TensorSpec
from mlserver_onnx_openvino.protocols.interface import ContentTypes, ModelInterface
from mlserver_onnx_openvino.protocols.v2 import generate, grpc, layouts, rest
from mlserver_onnx_openvino.protocols.v2.grpc_codec import GrpcCodec
from mlserver_onnx_openvino.protocols.v2.response import Output, V2Response
from mlserver_onnx_openvino.protocols.v2.rest_codec import RestCodec
from tests.support import v2
from tests.support.strategies import (
    json_values,
    tensors,
    with_bytes_changed,
    with_one_value_changed,
)

X = np.arange(6, dtype=np.float32).reshape(3, 2)
SPEC = TensorSpec("x", "FP32", (-1, 2))
SIGNATURE = Signature((SPEC,), (SPEC,))
OUTPUTS = {"outputs": [{"name": "x", "parameters": {"classification": 1}}], "id": "a"}
NESTED = {"inputs": [v2.head("x", X) | {"data": X.tolist()}]}
REFUSALS = (InvalidRequest, TooLarge)


def interface(signature=SIGNATURE):
    placement = Placement(CPU, "CPU", "f32", 0, 1)
    info = ModelInfo(ModelKind.GRAPH, signature, signature, placement, 1)
    return ModelInterface("m", None, info, ContentTypes())


def decoded(open_codec, model):
    """The codec and its request, which must not depend on what the model has cached."""

    def attempt(chosen):
        try:
            codec = open_codec()
            return codec, codec.decode(chosen, 0, inline=False)
        except REFUSALS as error:
            return None, error

    def summary(outcome):
        if isinstance(outcome, Exception):
            return type(outcome)
        tensors = {
            name: (array.dtype, array.shape, v2.to_bytes(array))
            for name, array in outcome.inputs.items()
        }
        return outcome.id, outcome.parameters, outcome.raw, outcome.size, tensors

    _, fresh = attempt(interface(model.info.signature))
    # The first time, the cache holds other requests. The second time, this one too.
    for _ in range(2):
        codec, request = attempt(model)
        assert summary(request) == summary(fresh)
    if codec is None:
        raise request
    return codec, request


def rest_codec(body, json_length=None, action="infer"):
    codec = RestCodec(action, "header id")
    codec.set_body(body, json_length)
    return codec


def grpc_codec(data):
    codec = GrpcCodec("header id")
    codec.open(data)
    return codec


# Shared by all tests, so that its cache fills with similar requests.
MODEL = interface()


def from_rest(body, json_length=None):
    return decoded(lambda: rest_codec(body, json_length), MODEL)[1]


def from_grpc(data):
    return decoded(lambda: grpc_codec(data), MODEL)[1]


def from_generate(body, signature=SIGNATURE):
    return decoded(lambda: rest_codec(body, action="generate"), interface(signature))[1]


def is_answered(make_codec, *arguments):
    """Echo the request. False if it is refused; any other exception fails the test."""
    try:
        codec, request = decoded(lambda: make_codec(*arguments), MODEL)
        SIGNATURE.check(request.inputs, "m")
        result = InferResult(request.inputs, 0, 0, MODEL.info.placement)
        return bool(codec.encode(MODEL, result))
    except REFUSALS:
        return False


def reply_of(array, content_type=None, binary=False):
    return V2Response("m", None, "id", [Output("x", array, content_type, binary)])


@given(tensors(), st.sampled_from([v2.plain, v2.zipped]), st.sampled_from([None, 1]))
def test_json_requests_are_read_exactly(array, encode, indent):
    body = json.dumps(encode(x=array), indent=indent).encode()
    assert_array_equal(from_rest(body).inputs["x"], array, strict=True)


@given(tensors().filter(lambda array: array.ndim and not array.dtype.hasobject))
def test_nested_data_is_read_exactly(array):
    body = json.dumps({"inputs": [v2.head("x", array) | {"data": array.tolist()}]})
    assert_array_equal(from_rest(body.encode()).inputs["x"], array, strict=True)


@given(tensors(), tensors())
def test_binary_requests_are_read_exactly(first, second):
    request = v2.framed(a=first, b=second)
    inputs = from_rest(
        request["data"], int(request["headers"][v2.HEADER_LENGTH])
    ).inputs
    assert_array_equal(inputs["a"], first, strict=True)
    assert_array_equal(inputs["b"], second, strict=True)


@given(tensors(), st.sampled_from([None, "np_gzip"]), st.booleans())
def test_rest_replies_are_written_exactly(array, content_type, binary):
    body = rest.write_response(
        reply_of(array, content_type, binary and not content_type)
    )
    assert_array_equal(v2.read_body(*body)["x"], array, strict=True)


@given(tensors(), st.booleans())
def test_grpc_round_trips(array, raw):
    response = pb.ModelInferResponse.FromString(
        grpc.write_response(reply_of(array), raw)
    )
    request = pb.ModelInferRequest(raw_input_contents=response.raw_output_contents)
    request.inputs.add(**v2.head("x", array), contents=response.outputs[0].contents)
    got = from_grpc(request.SerializeToString()).inputs["x"]
    assert_array_equal(got, array, strict=True)


@given(tensors().filter(lambda array: array.size > 1))
def test_generate_round_trips(array):
    spec = TensorSpec("x", v2.datatype_of(array), (-1, *array.shape[1:]))
    flat = {"x": json.loads(generate.write_response(reply_of(array), False))["x"]}
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        with pytest.raises(InvalidRequest, match=r"NaN|Infinity"):
            from_generate(json.dumps(flat).encode(), Signature((spec,), ()))
    else:
        got = from_generate(json.dumps(flat).encode(), Signature((spec,), ())).inputs
        assert_array_equal(got["x"], array, strict=True)


@given(
    st.sampled_from([v2.plain(x=X), v2.zipped(x=X), NESTED]).flatmap(
        lambda message: with_one_value_changed(message | OUTPUTS)
    )
)
def test_any_json_value_anywhere_is_answered_or_refused(message):
    if is_answered(rest_codec, json.dumps(message).encode()):
        assert [entry["name"] for entry in message["inputs"]] == ["x"]


@given(
    st.sampled_from([v2.plain(x=X), NESTED]).flatmap(
        lambda message: with_bytes_changed(json.dumps(message).encode())
    )
)
def test_damaged_json_is_refused_or_read_as_python_reads_it(body):
    if is_answered(rest_codec, body):
        expected = np.array(json.loads(body)["inputs"][0]["data"], np.float32)
        assert_array_equal(from_rest(body).inputs["x"].ravel(), expected.ravel())


@given(with_bytes_changed(v2.framed(x=X)["data"]), st.integers(-2, 2))
def test_damaged_binary_framing_is_answered_or_refused(body, shift):
    json_length = int(v2.framed(x=X)["headers"][v2.HEADER_LENGTH]) + shift
    if is_answered(rest_codec, body, json_length):
        assert from_rest(body, json_length).inputs["x"].tobytes() == body[json_length:]


@given(st.sampled_from([3, 10_000]), st.data())
def test_damaged_grpc_is_refused_or_read_as_protobuf_reads_it(rows, data):
    whole = v2.grpc_request("m", x=np.ones((rows, 2), np.float32)).SerializeToString()
    message = data.draw(with_bytes_changed(whole[:50])) + whole[50:]
    if is_answered(grpc_codec, message):
        (raw,) = pb.ModelInferRequest.FromString(message).raw_input_contents
        assert from_grpc(message).inputs["x"].tobytes() == raw


@given(json_values, json_values)
def test_any_generate_body_is_answered_or_refused(value, parameters):
    body = json.dumps({"x": value, "parameters": parameters}).encode()
    if is_answered(rest_codec, body, None, "generate"):
        expected = np.array(value, np.float32).reshape(-1, 2)
        assert_array_equal(from_generate(body).inputs["x"], expected)


@pytest.mark.parametrize("nested", [False, True])
def test_data_that_is_parsed_in_pieces_is_exact(nested):
    array = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)
    data = (array if nested else array.ravel()).tolist()
    body = json.dumps({"inputs": [v2.head("x", array) | {"data": data}]}).encode()
    assert_array_equal(from_rest(body).inputs["x"], array)
    assert_array_equal(v2.read_body(*rest.write_response(reply_of(array)))["x"], array)


@pytest.mark.parametrize(
    ("declared", "value", "shape"),
    [
        ((-1, 4), [0] * 8, (2, 4)),
        ((-1, -1), [0] * 8, (1, 8)),
        ((-1, -1), [[0] * 2] * 4, (4, 2)),
        ((), 1, ()),
    ],
)
def test_generate_shapes(declared, value, shape):
    signature = Signature((TensorSpec("x", "FP32", declared),), ())
    request = from_generate(json.dumps({"x": value}).encode(), signature)
    assert request.inputs["x"].shape == shape


@pytest.mark.parametrize("identifier", [None, "4f1c-9e"])
def test_a_repeated_header_is_read_once_and_the_values_each_time(
    monkeypatch, identifier
):
    model, head = interface(), {"id": identifier} if identifier else {}

    def codecs(x):
        framed, message = v2.framed(x=x), v2.grpc_request("m", x=x)
        message.id = identifier or ""
        yield rest_codec(json.dumps(head | v2.plain(x=x)).encode())
        yield rest_codec(json.dumps(head | v2.zipped(x=x)).encode())
        yield grpc_codec(message.SerializeToString())
        if not identifier:
            yield rest_codec(framed["data"], int(framed["headers"][v2.HEADER_LENGTH]))

    read_header = mock.Mock(wraps=layouts.read_header)
    monkeypatch.setattr(layouts, "read_header", read_header)
    counts = []
    for x in (X, X + 1):
        for codec in codecs(x):
            request = codec.decode(model, 0, inline=True)
            assert_array_equal(request.inputs["x"], x, strict=True)
            assert request.id == (identifier or "header id")
        counts.append(read_header.call_count)
    assert counts == [3 if identifier else 4] * 2


def test_what_a_pipeline_does_to_its_parameters_reaches_no_later_request():
    for parameters in ({"k": 1}, {"k": [1]}):
        body = json.dumps(v2.plain(x=X) | {"parameters": parameters}).encode()
        changed = from_rest(body).parameters
        changed["k"] *= 2
        assert from_rest(body).parameters == parameters


@pytest.mark.parametrize(
    "data", ["1,2,3,4,5,6]", "1,2,3],[4,5,6", "1,2,3,4,5,{}", "1,2,3,4,5,6]},{[", ""]
)
def test_bad_values_are_refused_in_a_body_whose_surroundings_are_known(data):
    good = json.dumps({"inputs": [v2.head("x", X) | {"data": [7] * 6}]})
    from_rest(good.encode())
    with pytest.raises(InvalidRequest):
        from_rest(good.replace("7, 7, 7, 7, 7, 7", data).encode())
