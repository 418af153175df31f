"""Calls in both directions, over a real socket pair."""

import asyncio
import socket

import pytest

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError, Unavailable
from mlserver_onnx_openvino.ipc.peer import Peer


class Target:
    def __init__(self):
        self.peer = Peer(self)
        self.notes = []
        self.is_waiting = asyncio.Event()
        self.was_cancelled = asyncio.Event()

    def note(self, value):
        self.notes.append(value)

    def read_notes(self):
        return self.notes

    async def ask_back(self):
        self.peer.progress_reporter()("asking")
        return await self.peer.call("read_notes")

    def fail(self, error):
        raise error

    async def wait(self):
        self.is_waiting.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.was_cancelled.set()

    async def count(self):
        for value in (0, None, 2):
            yield value


@pytest.fixture
async def pair():
    targets = Target(), Target()
    for target, end in zip(targets, socket.socketpair(), strict=True):
        await target.peer.open(end)
    yield targets
    for target in targets:
        target.peer.close(Unavailable("the test is over"))
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


async def test_notifications_run_in_order_and_before_a_later_call(pair):
    near, _ = pair
    for value in range(100):
        near.peer.notify("note", value)
    assert await near.peer.call("read_notes") == list(range(100))


async def test_a_method_can_report_progress_and_call_back(pair):
    near, _ = pair
    near.note("here")
    progress = []
    assert await near.peer.call("ask_back", on_progress=progress.append) == ["here"]
    assert progress == ["asking"]


async def test_a_stream_carries_values_that_are_false(pair):
    assert [value async for value in pair[0].peer.stream("count")] == [0, None, 2]


@pytest.mark.parametrize("error", [InvalidRequest("no"), LoadError("no")])
async def test_an_error_keeps_its_type(pair, error):
    with pytest.raises(type(error), match="no"):
        await pair[0].peer.call("fail", error)


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_method_is_cancelled_when_nobody_waits_for_it(pair, is_lost):
    near, far = pair
    call = asyncio.create_task(near.peer.call("wait"))
    await far.is_waiting.wait()
    if is_lost:
        near.peer.close(Unavailable("lost"))
    else:
        call.cancel()
    with pytest.raises(Unavailable if is_lost else asyncio.CancelledError):
        await call
    await far.was_cancelled.wait()
