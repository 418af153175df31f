"""Both ends of a connection between processes, over a real socket pair."""

import asyncio
import contextlib
import math
import socket

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.backends.remote.client import ModelClient
from mlserver_onnx_openvino.backends.remote.server import ModelServer
from mlserver_onnx_openvino.core.errors import InvalidRequest, Unavailable
from mlserver_onnx_openvino.core.messages import InferRequest
from tests.support.backends import PartsBackend


@pytest.fixture
async def ends():
    backend, link, (near, far) = PartsBackend(), ModelClient(), socket.socketpair()
    server = ModelServer()
    server.backends[0] = backend
    server.accept(far)
    await link.join(near)
    yield link, backend
    link.fail("the test is over")
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


def request(**inputs):
    return InferRequest("id", inputs, {}, False, math.inf)


async def test_large_and_small_calls_share_a_connection(ends):
    arrays = [np.arange(size) for size in (3_000_000, 0, 1, 20_000, 5)]
    results = await asyncio.gather(*(ends[0].infer(request(x=x)) for x in arrays))
    for array, result in zip(arrays, results, strict=True):
        assert_array_equal(result.outputs["x"], array, strict=True)


async def test_a_stream_comes_part_by_part_and_ends_with_its_error(ends):
    link, backend = ends
    parts = link.stream(request())
    for number in range(20):
        backend.parts.put_nowait(number)
        assert (await anext(parts)).outputs["x"] == number
    backend.parts.put_nowait(InvalidRequest("enough"))
    with pytest.raises(InvalidRequest, match="enough"):
        await anext(parts)


async def test_a_stream_waits_for_a_slow_caller_and_ends_when_it_leaves(ends):
    link, backend = ends
    for number in range(100):
        backend.parts.put_nowait(number)
    async with contextlib.aclosing(link.stream(request())) as parts:
        await anext(parts)
        await link.infer(request())
        assert backend.is_stream_open and backend.parts.qsize() > 80
    await link.infer(request())
    assert not backend.is_stream_open


async def test_a_lost_process_ends_a_stream_with_the_cause(ends):
    waiting = asyncio.ensure_future(anext(ends[0].stream(request())))
    await ends[0].infer(request())
    ends[0].fail("it crashed")
    with pytest.raises(Unavailable, match="it crashed"):
        await waiting
