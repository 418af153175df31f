"""V2 requests and replies, written without the product's own codecs."""

import base64
import gzip
import json
import struct

import numpy as np
from mlserver.grpc import dataplane_pb2 as pb
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub

from mlserver_onnx_openvino.config.triton.schema import message_class

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = [
    "BOOL",
    *(f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)),
    *("FP16", "FP32", "FP64", "BYTES"),
]


def dtype_of(datatype):
    name = datatype.lower().replace("fp", "float")
    return np.dtype(object if name == "bytes" else name)


def datatype_of(array):
    return next(name for name in DATATYPES if dtype_of(name) == array.dtype)


def extremes(datatype):
    """Two rows that hold the datatype's most awkward values."""
    dtype = dtype_of(datatype)
    if datatype == "BYTES":
        return np.array([[b"", "é日本".encode()], [b"a b", b'"\\']], object)
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return np.array([[info.min, info.max], [0.1, info.tiny]], dtype)
    info = np.iinfo(dtype)
    return np.array([[info.min, info.max], [1, info.max - 2]], dtype)


def to_bytes(array):
    if not array.dtype.hasobject:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(item)) + item for item in array.flat)


def from_bytes(raw, datatype, shape):
    if datatype != "BYTES":
        return np.frombuffer(raw, dtype_of(datatype)).reshape(shape)
    items = []
    while raw:
        end = 4 + struct.unpack_from("<I", raw)[0]
        items.append(raw[4:end])
        raw = raw[end:]
    return np.array(items, object).reshape(shape)


def head(name, array):
    return {"name": name, "datatype": datatype_of(array), "shape": list(array.shape)}


def plain(**arrays):
    def values(array):
        return [
            v.decode() if isinstance(v, bytes) else v for v in array.ravel().tolist()
        ]

    return {"inputs": [head(n, a) | {"data": values(a)} for n, a in arrays.items()]}


def zipped(**arrays):
    def chunk(array):
        return base64.b64encode(gzip.compress(to_bytes(array))).decode()

    return {
        "parameters": {"content_type": "np_gzip"},
        "inputs": [head(n, a) | {"data": [chunk(a)]} for n, a in arrays.items()],
    }


def framed(**arrays):
    """The keywords for `post` of a request with binary tensors."""
    raws = [to_bytes(array) for array in arrays.values()]
    inputs = [
        head(name, array) | {"parameters": {"binary_data_size": len(raw)}}
        for (name, array), raw in zip(arrays.items(), raws, strict=True)
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    body = text.encode() + b"".join(raws)
    return {"data": body, "headers": {HEADER_LENGTH: str(len(text))}}


def read_body(body, json_length=None):
    json_length = int(json_length or len(body))
    rest, arrays = body[json_length:], {}
    for output in json.loads(body[:json_length])["outputs"]:
        datatype, shape = output["datatype"], output["shape"]
        parameters = output.get("parameters", {})
        if (size := parameters.get("binary_data_size")) is not None:
            array, rest = from_bytes(rest[:size], datatype, shape), rest[size:]
        elif parameters.get("content_type") == "np_gzip":
            (chunk,) = output["data"]
            raw = gzip.decompress(base64.b64decode(chunk))
            array = from_bytes(raw, datatype, shape)
        else:
            values = [v.encode() if isinstance(v, str) else v for v in output["data"]]
            array = np.array(values, dtype_of(datatype)).reshape(shape)
        arrays[output["name"]] = array
    assert not rest
    return arrays


def read(response):
    assert response.status_code == 200, response.text
    return read_body(response.content, response.headers.get(HEADER_LENGTH))


def stub(channel):
    return GRPCInferenceServiceStub(channel)


def grpc_request(model, version="", **arrays):
    request = pb.ModelInferRequest(model_name=model, model_version=version)
    for name, array in arrays.items():
        request.inputs.add(**head(name, array))
        request.raw_input_contents.append(to_bytes(array))
    return request


def triton_stream(channel, requests):
    """ModelStreamInfer, with the replies read as Triton's client reads them."""
    return channel.stream_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        pb.ModelInferRequest.SerializeToString,
        message_class("ModelStreamInferResponse").FromString,
    )(iter(requests), timeout=60)


def grpc_read(response):
    return {
        output.name: from_bytes(raw, output.datatype, output.shape)
        for output, raw in zip(
            response.outputs, response.raw_output_contents, strict=True
        )
    }
