"""Real sessions with dictated times, as no test may depend on a clock."""

import types

import numpy as np
import pytest

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.core.spare_cpus import SpareCpus
from mlserver_onnx_openvino.engine import runner, wide_instance
from mlserver_onnx_openvino.engine.sessions import Session
from tests.support import graphs
from tests.support.gates import until
from tests.support.graphs import model, node, tensor

WIDTH = 600
X = np.arange(WIDTH, dtype=np.float32)[None]


@pytest.fixture
def machine(monkeypatch):
    """`threads` gets those of the session of each run."""
    state = types.SimpleNamespace(gain=2, is_busy=False, free=1e15, threads=[])

    def fastest_times(runs, turns=3):
        return [1, 1 / state.gain][: len(runs)]

    def noting_threads(open_session):
        def open_it(path, config, threads):
            session = open_session(path, config, threads)

            def run(inputs):
                state.threads.append(threads)
                return Session.run(session, inputs)

            session.run = run
            return session

        return open_it

    monkeypatch.setattr(wide_instance, "fastest_times", fastest_times)
    monkeypatch.setattr(wide_instance, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(wide_instance, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(wide_instance, "free_memory", lambda: state.free)
    monkeypatch.setattr(wide_instance, "is_machine_busy", lambda _: state.is_busy)
    monkeypatch.setattr(SpareCpus, "suffice_for", lambda *_: not state.is_busy)
    monkeypatch.setattr("mlserver_onnx_openvino.scheduling.scheduler.MIN_SECONDS", 0)
    monkeypatch.setattr(
        "mlserver_onnx_openvino.scheduling.scheduler.WORTH_A_THREAD_SECONDS", 0
    )
    for name in ("open_openvino", "open_cpu"):
        monkeypatch.setattr(runner, name, noting_threads(getattr(runner, name)))
    return state


async def until_idle(loaded):
    scheduler = loaded.backend._scheduler  # noqa: SLF001
    await until(lambda: len(scheduler._idle) == loaded.backend.info.instances)  # noqa: SLF001


async def threads_of_a_lone_request(loaded, machine):
    await until_idle(loaded)
    machine.threads.clear()
    assert np.array_equal((await loaded(x=X))["y"], X + 1)
    return machine.threads[0]


@pytest.mark.parametrize("provider", [OPENVINO, CPU])
async def test_a_lone_request_gets_all_threads_while_the_cores_are_idle(
    load_here, machine, provider
):
    loaded = await load_here(graphs.heavy(WIDTH, 1), providers=[provider])
    assert (loaded.placement.provider, loaded.backend.info.instances) == (provider, 2)
    assert await threads_of_a_lone_request(loaded, machine) == 2
    machine.is_busy = True
    assert await threads_of_a_lone_request(loaded, machine) == 1


@pytest.mark.parametrize(
    ("change", "settings"),
    [({"gain": 1.1}, {}), ({"free": 0}, {}), ({}, {"instances": 2})],
)
async def test_no_copy_is_kept_without_a_gain_or_memory_or_against_the_settings(
    load_here, machine, change, settings
):
    vars(machine).update(change)
    loaded = await load_here(graphs.heavy(WIDTH, 1), **settings)
    assert await threads_of_a_lone_request(loaded, machine) == 1
    assert len(loaded.backend._engine.runner._sessions) == 2  # noqa: SLF001


@pytest.mark.parametrize(("gain", "threads"), [(2, 2), (1, 1)])
async def test_a_timing_on_a_busy_machine_is_repeated_once_it_is_quiet(
    load_here, machine, gain, threads
):
    vars(machine).update(gain=1, is_busy=True)
    loaded = await load_here(graphs.heavy(WIDTH, 1))
    assert await threads_of_a_lone_request(loaded, machine) == 1
    vars(machine).update(gain=gain, is_busy=False)
    # No request is needed for that, as its caller's next one would disturb the timing.
    wide = loaded.backend._engine.wide  # noqa: SLF001
    await until(lambda: wide.pause_before_timing() is None)
    assert await threads_of_a_lone_request(loaded, machine) == threads
    assert len(loaded.backend._engine.runner._sessions) == 1 + threads  # noqa: SLF001


async def test_without_a_pause_the_timing_is_repeated_before_a_lone_run(
    load_here, machine, monkeypatch
):
    monkeypatch.setattr(wide_instance, "_PAUSE_SECONDS", 3600)
    vars(machine).update(gain=1, is_busy=True)
    loaded = await load_here(graphs.heavy(WIDTH, 1))
    vars(machine).update(gain=2, is_busy=False)
    assert await threads_of_a_lone_request(loaded, machine) == 2


async def test_a_gain_that_shows_only_at_a_later_try_counts(
    load_here, machine, monkeypatch
):
    wide_seconds = iter([1, 1, 1, 0.5])
    monkeypatch.setattr(wide_instance, "_PATIENCE_SECONDS", 600)
    monkeypatch.setattr(
        wide_instance,
        "fastest_times",
        lambda runs, **_: [1, next(wide_seconds)][: len(runs)],
    )
    loaded = await load_here(graphs.heavy(WIDTH, 1))
    assert await threads_of_a_lone_request(loaded, machine) == 2


async def test_a_run_that_fails_on_all_threads_is_an_error_and_harms_no_later_one(
    load_here, machine
):
    graph = model(
        [node("MatMul", "x w", "h"), node("Add", "h b", "y")],
        [tensor("x", shape=["n", WIDTH]), tensor("b", shape=["m", WIDTH])],
        [tensor("y", shape=[None, WIDTH])],
        w=np.eye(WIDTH, dtype=np.float32),
    )
    loaded = await load_here(graph)
    for _ in range(2):
        await until_idle(loaded)
        machine.threads.clear()
        assert np.array_equal((await loaded(x=X, b=X))["y"], 2 * X)
        assert 2 in machine.threads
        await until_idle(loaded)
        with pytest.raises(InvalidRequest):
            await loaded(x=X.repeat(3, 0), b=X.repeat(2, 0))
