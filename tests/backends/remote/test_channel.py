"""Both ends of a connection between processes, over a real socket pair."""

import asyncio
import contextlib
import math
import socket
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.backends.remote import packets
from mlserver_onnx_openvino.backends.remote.link import Link
from mlserver_onnx_openvino.backends.remote.server import RpcServer
from mlserver_onnx_openvino.core.errors import InvalidRequest, Unavailable
from mlserver_onnx_openvino.core.messages import InferRequest
from tests.support.backends import PartsBackend
from tests.support.strategies import tensors


@given(st.lists(tensors(), max_size=3))
def test_arrays_arrive_as_they_were_sent(arrays):
    sent = [view for array in arrays for view in (array, array.T)]
    body = memoryview(b"".join(packets.pack_now(sent)))
    for copy, array in zip(packets.unpack_now(body), sent, strict=True):
        assert_array_equal(copy, array, strict=True)
        assert copy.flags.aligned


async def test_nothing_large_is_pickled_or_copied_on_the_event_loop(monkeypatch):
    monkeypatch.setattr(asyncio, "to_thread", spy := mock.Mock(wraps=asyncio.to_thread))
    numbers, texts = np.ones(1 << 20), np.array([bytes(1 << 20), b"a"], object)
    assert any(np.shares_memory(part, numbers) for part in await packets.pack(numbers))
    assert not spy.called
    body = memoryview(b"".join(await packets.pack(texts)))
    assert (await packets.unpack(body)).tolist() == texts.tolist()
    assert spy.call_count == 2


@pytest.fixture
async def ends():
    backend, link, (near, far) = PartsBackend(), Link(), socket.socketpair()
    opener = mock.AsyncMock(return_value=backend)
    serving = asyncio.create_task(RpcServer().serve(far, opener))
    await link.open(near, None)
    yield link, backend
    link.fail("the test is over")
    await serving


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
