"""Arrays on their way between processes."""

import asyncio
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.ipc import packets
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
