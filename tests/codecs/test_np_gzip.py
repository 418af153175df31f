import base64
import gzip
import io
import itertools
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlserver.codecs import NumpyCodec
from mlserver.codecs.base import find_input_codec, find_input_codec_by_payload
from mlserver.codecs.errors import CodecError
from mlserver.grpc.converters import ModelInferRequestConverter
from mlserver.types import RequestInput
from numpy.testing import assert_array_equal

from mlserver_np_gzip import NumpyGzipCodec, NumpyGzipRequestCodec
from tests.support import v2
from tests.support.strategies import tensors

ARRAY = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
RAW = ARRAY.tobytes()
STREAM = gzip.compress(RAW)


def b64(data):
    return base64.b64encode(data).decode()


def decode(data, shape=ARRAY.shape, datatype="FP32"):
    tensor = RequestInput(name="x", datatype=datatype, shape=shape, data=data)
    return NumpyGzipCodec.decode_input(tensor)


@given(tensors())
def test_what_we_encode_the_standard_library_reads(array):
    output = NumpyGzipCodec.encode_output("y", array)
    (chunk,) = output.data.root
    assert gzip.decompress(base64.b64decode(chunk)) == v2.to_bytes(array)
    assert output.shape == list(array.shape)
    assert_array_equal(NumpyGzipCodec.decode_output(output), array, strict=True)


@given(tensors(), st.lists(st.integers(0, 200), max_size=4))
def test_chunks_may_be_cut_anywhere(array, cuts):
    raw = v2.to_bytes(array)
    edges = [0, *sorted(cuts), None]
    pieces = [raw[start:end] for start, end in itertools.pairwise(edges)]
    data = [b64(gzip.compress(piece)) for piece in pieces]
    got = decode(data, array.shape, v2.datatype_of(array))
    assert_array_equal(got, array, strict=True)


@given(st.integers(0, len(STREAM) - 1), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_stream_is_refused_or_still_right(at, inserted, removed):
    try:
        got = decode([b64(STREAM[:at] + inserted + STREAM[at + removed :])])
    except CodecError as error:
        assert error.status_code == 400
    else:
        assert_array_equal(got, ARRAY)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b64(STREAM), id="bare string"),
        pytest.param([base64.encodebytes(STREAM).decode()], id="line breaks"),
        pytest.param([base64.urlsafe_b64encode(STREAM).decode().rstrip("=")], id="url"),
        pytest.param([b64(gzip.compress(RAW[:9]) + gzip.compress(RAW[9:]))], id="two"),
        pytest.param([b64(zlib.compress(RAW))], id="zlib"),
        pytest.param([STREAM], id="gzip bytes"),
        pytest.param([b64(STREAM).encode()], id="base64 bytes"),
        pytest.param([b64(STREAM[:50]), b64(STREAM[50:])], id="one stream, cut"),
    ],
)
def test_spellings(data):
    assert_array_equal(decode(data), ARRAY)


def test_a_second_member_is_not_dropped():
    with pytest.raises(CodecError, match="expected 400 bytes"):
        decode([b64(STREAM + STREAM)])


def test_npy_is_refused_by_name():
    file = io.BytesIO()
    np.save(file, ARRAY)
    with pytest.raises(CodecError, match=r"\.npy"):
        decode([b64(gzip.compress(file.getvalue()))])


def test_inflation_stops_at_the_declared_size():
    bomb = [b64(gzip.compress(bytes(1 << 20)) * 200)]
    tracemalloc.start()
    with pytest.raises(CodecError, match="expected 400 bytes"):
        decode(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_a_shape_beyond_the_limit_is_refused_first():
    with pytest.raises(CodecError, match="MLSERVER_OPENVINO_MAX_REQUEST_BYTES"):
        decode(["not even base64"], [1 << 30])


def test_big_endian_and_transposed_arrays_keep_their_values():
    array = ARRAY.astype(">f4").T
    assert_array_equal(
        NumpyGzipCodec.decode_input(NumpyGzipCodec.encode_input("x", array)), array
    )


def test_the_request_codec_survives_grpc():
    request = NumpyGzipRequestCodec.encode_request(ARRAY)
    message = ModelInferRequestConverter.from_types(request, "m")
    assert gzip.decompress(message.inputs[0].contents.bytes_contents[0]) == RAW
    back = ModelInferRequestConverter.to_types(message)
    assert_array_equal(NumpyGzipRequestCodec.decode_request(back), ARRAY)


def test_it_is_registered_without_claiming_arrays():
    assert find_input_codec("np_gzip") is NumpyGzipCodec
    assert find_input_codec_by_payload(ARRAY) is NumpyCodec


def test_it_imports_neither_the_runtime_nor_onnxruntime():
    code = (
        "import sys, mlserver_np_gzip; print([m for m in sys.modules if 'onnx' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"[]"
