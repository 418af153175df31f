"""Runs in the `kserve` SDK's own environment: URL GRPC_ADDRESS."""

import asyncio
import sys

import numpy as np
from kserve import (
    InferenceGRPCClient,
    InferenceRESTClient,
    InferInput,
    InferRequest,
    RESTConfig,
)

ARRAYS = {
    "FP32": np.array([[0.1, 3e38]], np.float32),
    "FP16": np.array([[0.1, 65504]], np.float16),
    "INT64": np.array([[2**63 - 1, -1]]),
    "BYTES": np.array([[b"", "é日本".encode()]], object),
}


def request(binary):
    inputs = []
    for datatype, array in ARRAYS.items():
        inputs.append(InferInput(f"in_{datatype}", list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array, binary_data=binary or datatype == "FP16")
    return InferRequest("echo", inputs)


def check(what, response):
    for datatype, array in ARRAYS.items():
        got = response.get_output_by_name(f"out_{datatype}").as_numpy()
        values = [v.encode() if isinstance(v, str) else v for v in got.flat]
        assert (got.shape, values) == (array.shape, list(array.flat)), (what, got)
    print(f"{what}: passed")


async def main(url, address):
    rest = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await rest.is_server_live(url)
    assert await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "echo")
    check("REST, binary", await rest.infer(url, request(True), model_name="echo"))
    check("REST, JSON", await rest.infer(url, request(False), model_name="echo"))
    await rest.close()
    async with InferenceGRPCClient(address) as grpc:
        assert await grpc.is_server_live()
        assert await grpc.is_server_ready()
        assert await grpc.is_model_ready("echo")
        check("gRPC", await grpc.infer(request(True)))


asyncio.run(main(*sys.argv[1:]))
