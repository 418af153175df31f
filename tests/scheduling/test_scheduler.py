"""The scheduler on its own, with a runner whose runs end when the test says so."""

import asyncio
import math
import threading
import time

import numpy as np
import pytest

from mlserver_onnx_openvino.core.errors import InvalidRequest, TimedOut, Unavailable
from mlserver_onnx_openvino.core.messages import CPU, Placement
from mlserver_onnx_openvino.engine.runner import WIDE, RunOutput
from mlserver_onnx_openvino.scheduling.rows import RowBatching
from mlserver_onnx_openvino.scheduling.scheduler import Scheduler

BAD = 13


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


class HeldRunner:
    """Negates `x`. It notes the first column of each run, and waits to be released."""

    instance_threads, computes_on_caller, time_follows_shapes = 1, True, False
    # What each run adds to `clock`, which is the scheduler's.
    seconds, clock = 1e-6, 0
    placement = Placement(CPU, "CPU", "f32", 0, 1)

    def __init__(self, instances):
        self.instances, self.runs, self.released = instances, [], threading.Event()
        self.used = []

    def run(self, instance, inputs, batched=False):
        self.used.append(instance)
        self.runs.append(inputs["x"][:, 0].tolist())
        self.thread = threading.current_thread()
        assert self.released.wait(30)
        self.clock += self.seconds
        if (inputs["x"] == BAD).any():
            raise InvalidRequest("unlucky")
        return RunOutput({"y": -inputs["x"]})


class AlwaysWide:
    """It stands for a wide instance that is faster, on a machine with idle cores."""

    def is_usable(self):
        return True

    def time_if_due(self, instance):
        pass

    def pause_before_timing(self):
        return None


class Rig:
    def __init__(self, policy, instances=1, cpus=1):
        self.runner = HeldRunner(instances)
        self.scheduler = Scheduler(
            self.runner, policy, cpus, asyncio.get_running_loop(), AlwaysWide()
        )
        self.scheduler._clock = lambda: self.runner.clock
        self.statistics = self.scheduler.statistics

    def submit(self, value, rows=1, width=1, deadline=math.inf):
        inputs = {"x": np.full((rows, width), value)}
        return asyncio.create_task(self.scheduler.run("id", inputs, deadline))

    async def reaches(self, runs, queued):
        await until(
            lambda: (len(self.runner.runs), self.statistics().queued) == (runs, queued)
        )

    async def has_idle(self, count):
        """Those threads have looked at the queue, and gone to sleep."""
        await until(lambda: len(self.scheduler._idle) == count)

    async def occupy(self):
        """Start a run, so that the jobs that follow have to queue."""
        self.first = self.submit(0)
        await self.reaches(runs=1, queued=0)

    async def finish(self, *jobs):
        self.runner.released.set()
        return await asyncio.gather(*jobs, return_exceptions=True)


@pytest.fixture
async def rig():
    rigs = []

    def make(*arguments, **options):
        rigs.append(Rig(*arguments, **options))
        return rigs[-1]

    yield make
    for made in rigs:
        made.runner.released.set()
        await asyncio.to_thread(made.scheduler.close)


async def test_a_batch_takes_the_oldest_job_and_those_of_its_key_that_fit(rig):
    queue = rig(RowBatching(4))
    await queue.occupy()
    shapes = {1: (2, 1), 2: (1, 9), 3: (3, 1), 4: (2, 1), 5: (1, 9), 6: (5, 1)}
    jobs = [queue.submit(value, *shape) for value, shape in shapes.items()]
    await queue.reaches(runs=1, queued=6)
    results = await queue.finish(*jobs)
    assert queue.runner.runs[1:] == [[1, 1, 4, 4], [2, 5], [3] * 3, [6] * 5]
    for (value, shape), result in zip(shapes.items(), results, strict=True):
        assert result.outputs["y"].tolist() == np.full(shape, -value).tolist()
    assert [sum(result.batch_rows) for result in results] == [4, 2, 3, 0, 0, 5]
    assert queue.statistics().queued == 0


async def test_only_a_job_that_is_alone_after_another_such_runs_wide(rig):
    queue = rig(RowBatching(1), instances=2, cpus=2)
    queue.runner.seconds = 1
    await queue.occupy()
    second = queue.submit(1)
    await queue.reaches(runs=2, queued=0)
    await queue.finish(queue.first, second)
    for value in (2, 3, 4):
        await queue.has_idle(2)
        await queue.submit(value)
    is_wide = [instance == WIDE for instance in queue.runner.used]
    assert is_wide == [True, False, False, True, True]


async def test_a_job_that_is_known_to_be_short_does_not_run_wide(rig):
    queue = rig(RowBatching(1), instances=2, cpus=2)
    await queue.finish(queue.submit(1))
    await queue.has_idle(2)
    await queue.submit(2)
    assert [instance == WIDE for instance in queue.runner.used] == [True, False]


async def test_a_job_does_not_run_wide_while_another_model_is_busy(rig):
    busy, other = (rig(RowBatching(1), instances=2, cpus=2) for _ in range(2))
    await busy.occupy()
    await other.finish(other.submit(1))
    assert other.runner.used[0] != WIDE
    await busy.finish(busy.first)


async def test_a_failed_batch_is_rerun_singly_and_only_the_bad_job_fails(rig):
    queue = rig(RowBatching(4))
    await queue.occupy()
    jobs = [queue.submit(value) for value in (1, BAD, 2)]
    await queue.reaches(runs=1, queued=3)
    one, bad, two = await queue.finish(*jobs)
    assert queue.runner.runs[1:] == [[1, BAD, 2], [1], [BAD], [2]]
    assert (one.outputs["y"], str(bad), two.outputs["y"]) == (-1, "unlucky", -2)
    assert queue.statistics().counts["batch_reruns"] == 1


async def test_cancelled_and_expired_jobs_leave_the_queue_without_running(rig):
    queue = rig(RowBatching(4))
    await queue.occupy()
    cancelled, kept = queue.submit(1), queue.submit(2)
    with pytest.raises(TimedOut):
        await queue.submit(3, deadline=time.monotonic() + 0.01)
    cancelled.cancel()
    await queue.reaches(runs=1, queued=1)
    await queue.finish(kept)
    assert queue.runner.runs == [[0], [2]]


async def test_a_quiet_model_gets_one_instance_while_another_takes_all_cpus(rig):
    busy, quiet = (rig(RowBatching(1), instances=2, cpus=2) for _ in range(2))
    jobs = [busy.submit(value) for value in (1, 2, 3)]
    await busy.reaches(runs=2, queued=1)
    others = [quiet.submit(value) for value in (1, 2)]
    await quiet.reaches(runs=1, queued=1)
    await quiet.has_idle(1)
    assert quiet.runner.runs == [[1]]
    results = await quiet.finish(*others) + await busy.finish(*jobs)
    assert [result.outputs["y"] for result in results] == [-1, -2, -1, -2, -3]


async def test_closing_runs_what_is_queued_and_refuses_the_rest(rig):
    queue = rig(RowBatching(1))
    await queue.occupy()
    queued = queue.submit(1)
    await queue.reaches(runs=1, queued=1)
    closing = asyncio.create_task(asyncio.to_thread(queue.scheduler.close))
    await until(lambda: queue.scheduler._closed)
    await queue.finish(closing)
    assert (await queued).outputs["y"] == -1
    with pytest.raises(Unavailable, match="unloaded"):
        await queue.submit(2)


async def test_the_policy_decides_what_shares_a_run(rig):
    class ByParity(RowBatching):
        def key(self, inputs):
            return int(inputs["x"][0, 0]) % 2

    queue = rig(ByParity(8))
    await queue.occupy()
    jobs = [queue.submit(value) for value in range(1, 6)]
    await queue.reaches(runs=1, queued=5)
    await queue.finish(*jobs)
    assert queue.runner.runs[1:] == [[1, 3, 5], [2, 4]]


@pytest.mark.parametrize("is_steady", [True, False])
async def test_only_a_run_that_is_sure_to_be_quick_stays_on_the_loop(rig, is_steady):
    async def ran_on_loop(*arguments, **options):
        await queue.has_idle(1)
        await asyncio.gather(
            queue.submit(*arguments, **options), return_exceptions=True
        )
        return queue.runner.thread is threading.current_thread()

    queue = rig(RowBatching(1))
    queue.runner.time_follows_shapes = is_steady
    queue.runner.released.set()
    # A failure shows nothing of the time that a run takes.
    assert [await ran_on_loop(value) for value in (BAD, 1)] == [False, False]
    assert await ran_on_loop(1) == is_steady
    assert not await ran_on_loop(1, width=2)
    assert not await ran_on_loop(1, rows=100_000)


async def test_slow_work_is_shared_evenly_with_an_instance_that_is_busy(rig):
    queue = rig(RowBatching(32), instances=2, cpus=2)
    queue.runner.seconds = 0.01
    await queue.finish(queue.submit(0))
    queue.runner.released.clear()
    alone = queue.submit(1)
    await queue.reaches(runs=2, queued=0)
    jobs = [queue.submit(2) for _ in range(15)]
    await queue.reaches(runs=3, queued=7)
    await queue.finish(alone, *jobs)
    assert queue.runner.runs[2] == [2] * 8
