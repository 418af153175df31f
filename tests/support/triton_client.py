"""Calls a test server with `tritonclient`: MODULE ADDRESS.

A program of its own, because `tritonclient.grpc` and MLServer define the same protobuf
names and so cannot share a process.
"""

import asyncio
import importlib
import inspect
import sys

import numpy as np
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def main(module, address):
    library = importlib.import_module(module)
    client = library.InferenceServerClient(address)

    def infer(model, arrays, **options):
        inputs = []
        for name, array in arrays.items():
            datatype = np_to_triton_dtype(array.dtype)
            inputs.append(library.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array)
        return done(client.infer(model, inputs, **options))

    assert await done(client.is_server_live())
    assert await done(client.is_server_ready())
    assert await done(client.is_model_ready("add", "v9"))
    assert "FP32" in str(await done(client.get_model_metadata("add")))
    assert "READY" in str(await done(client.get_model_repository_index()))

    arrays = [
        np.array([[True, False]]),
        np.array([[b"", "é日本".encode()]], object),
        *(np.array([[np.iinfo(t).min, np.iinfo(t).max]], t) for t in NUMBERS),
        *(np.array([[0.1, np.finfo(t).max]], t) for t in ("f2", "f4", "f8")),
    ]
    named = {np_to_triton_dtype(array.dtype): array for array in arrays}
    result = await infer("echo", {f"in_{name}": a for name, a in named.items()})
    for name, array in named.items():
        assert_array_equal(result.as_numpy(f"out_{name}"), array, strict=True)

    image = np.random.default_rng(0).random((1, 3, 640, 640), np.float32)
    assert_array_equal((await infer("image", {"x": image})).as_numpy("y"), image + 1)

    scores = {"x": np.array([[1, 3, 2]], np.float32)}
    top = library.InferRequestedOutput("y", class_count=1)
    result = await infer("add", scores, outputs=[top], model_version="v9")
    assert result.as_numpy("y").tolist() == [[b"12.000000:1:dog"]]

    keys = ["request_", "response_"] if "http" in module else [""]
    zipped = {f"{key}compression_algorithm": "gzip" for key in keys}
    result = await infer("image", {"x": image * 0}, **zipped)
    assert_array_equal(result.as_numpy("y"), 1)

    try:
        await infer("add", {"z": scores["x"]})
    except InferenceServerException as error:
        print(error.message())
    await done(client.close())


asyncio.run(main(*sys.argv[1:]))
