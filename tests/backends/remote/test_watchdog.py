"""The watchdog's verdicts on a run that this thread pretends to be in."""

import asyncio
from types import SimpleNamespace

import pytest

from mlserver_onnx_openvino.backends.remote import watchdog
from mlserver_onnx_openvino.config.settings import ModelOptions
from mlserver_onnx_openvino.core.runs import active_runs
from mlserver_onnx_openvino.engine.tuning import Tuning

CALL = 7


@pytest.fixture
async def rig(monkeypatch):
    def look():
        made.looks += 1
        return made.used

    made = SimpleNamespace(used=0, free=1000, looks=0, verdict=asyncio.Future())
    monkeypatch.setattr(watchdog, "memory_limit", lambda: 1000)
    monkeypatch.setattr(watchdog, "own_memory", look)
    monkeypatch.setattr(watchdog, "free_memory", lambda: made.free)
    made.server = SimpleNamespace(calls={CALL}, input_bytes=0)
    spec = SimpleNamespace(options=ModelOptions(), tuning=Tuning(max_memory_bytes=500))
    watchdog.Watchdog(
        made.server, spec, 0, lambda *v: made.verdict.set_result(v)
    ).wake()
    active_runs.begin([CALL])
    yield made
    active_runs.end()


async def is_let_be(rig):
    enough = rig.looks + 2
    while rig.looks < enough and not rig.verdict.done():
        await asyncio.sleep(0.01)
    return not rig.verdict.done()


async def test_a_run_within_its_bound_is_ended_when_the_container_is_full(rig):
    rig.used = 400
    assert await is_let_be(rig)
    rig.free = 10
    blamed, error = await rig.verdict
    assert (blamed, "running out" in str(error)) == ({CALL}, True)


async def test_a_compile_and_queued_inputs_are_not_held_against_a_run(rig):
    with active_runs.compiling():
        rig.used = 2000
    assert await is_let_be(rig)
    rig.used, rig.server.input_bytes = 3000, 1000
    assert await is_let_be(rig)
    rig.used += 501
    assert "more than 500 bytes" in str((await rig.verdict)[1])
