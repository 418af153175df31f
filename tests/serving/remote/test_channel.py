"""Both ends of a connection between processes, over a real socket pair."""

import asyncio
import contextlib
import math
import socket
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.core.errors import InvalidRequest, Unavailable
from mlserver_onnx_openvino.core.messages import InferRequest
from mlserver_onnx_openvino.serving.remote import packets
from mlserver_onnx_openvino.serving.remote.channel import Channel, Kind
from mlserver_onnx_openvino.serving.remote.link import Link
from mlserver_onnx_openvino.serving.remote.server import RpcServer
from tests.support.backends import PartsBackend
from tests.support.strategies import tensors


class Wire(bytearray):
    write = bytearray.extend

    def is_closing(self):
        return False

    def __bool__(self):
        return True


@given(st.lists(st.lists(tensors(), max_size=3), max_size=4), st.randoms())
def test_messages_arrive_whole_however_they_are_cut(messages, random):
    received, wire = [], Wire()
    sender, receiver = Channel(None, None), Channel(lambda *m: received.append(m), None)
    sender.connection_made(wire)
    for number, arrays in enumerate(messages):
        named = {str(index): array.T for index, array in enumerate(arrays)}
        parts = random.random() < 0.5 and packets.pack_small("value", named)
        sender.send(
            Kind.INFER, number, parts or asyncio.run(packets.pack("value", named))
        )
    while len(wire):
        space = receiver.get_buffer(-1)
        size = random.randint(1, min(len(space), len(wire)))
        space[:size] = wire[:size]
        del wire[:size]
        receiver.buffer_updated(size)
    assert [number for _, number, _ in received] == list(range(len(messages)))
    for (_, _, body), arrays in zip(received, messages, strict=True):
        value, named = packets.unpack_small(body)
        assert value == "value"
        for copy, array in zip(named.values(), arrays, strict=True):
            assert_array_equal(copy, array.T, strict=True)


async def test_nothing_large_is_pickled_or_copied_on_the_event_loop(monkeypatch):
    sizes, write = {True: 0, False: 0}, packets._Writer.write  # noqa: SLF001

    def note(writer, data):
        write(writer, data)
        sizes[threading.current_thread() is threading.main_thread()] += len(data)

    monkeypatch.setattr(packets._Writer, "write", note)  # noqa: SLF001
    numbers, texts = np.ones(1 << 20), np.array([bytes(1 << 20), b"a"], object)
    assert np.shares_memory((await packets.pack(None, {"x": numbers}))[-1], numbers)
    parts = await packets.pack(None, {"x": texts})
    assert sizes[True] < 1000 < 1 << 20 < sizes[False]
    _, named = await packets.unpack(memoryview(b"".join(parts)))
    assert named["x"].tolist() == texts.tolist()


@pytest.fixture
async def ends():
    backend, link, (near, far) = PartsBackend(), Link(), socket.socketpair()
    server = RpcServer(lambda _: contextlib.nullcontext(backend))
    serving = asyncio.create_task(server.serve(far))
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
