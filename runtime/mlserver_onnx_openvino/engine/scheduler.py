"""The queue of one model, and the lanes that empty it in batches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..errors import RequestError, TimedOut, Unavailable, as_request_error
from ..logs import request_id
from ..messages import Result
from ..signature import Tensors
from .runner import Answer, Runner

_Shapes = dict[str, tuple[int, ...]]

# The threads at work in each busy lane of this process, whatever its model.
_busy: dict[object, int] = {}


@dataclass(slots=True, eq=False)
class _Job:
    request_id: str
    inputs: Tensors
    # Jobs with equal keys may share a run. None: this one runs alone.
    key: _Shapes | None
    rows: int
    queued_at: float
    future: asyncio.Future[Result]
    waiting: bool = True


_Outcome = tuple[_Job, Result | RequestError]


class Scheduler:
    """A batch forms only when a lane is free, from the jobs that are waiting then.

    Every model may always use one lane, so a busy model cannot starve a quiet one. It
    gets more only while all models together stay within `cpus` threads.
    """

    def __init__(
        self,
        runner: Runner,
        max_batch_size: int,
        cpus: int,
        on_depth: Callable[[int], None],
    ) -> None:
        self._runner, self._max_rows, self._on_depth = runner, max_batch_size, on_depth
        self._cpus = max(cpus, runner.lanes * runner.lane_threads)
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[_Job] = deque()
        self._wakeup = threading.Condition(threading.Lock())
        self._running = 0
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=[lane], name="lane", daemon=True)
            for lane in range(runner.lanes)
        ]
        for thread in self._threads:
            thread.start()

    async def run(self, identifier: str, inputs: Tensors, deadline: float) -> Result:
        key, rows = _batch_key(inputs)
        now = time.monotonic()
        job = _Job(identifier, inputs, key, rows, now, self._loop.create_future())
        if now >= deadline:
            raise TimedOut.in_queue()
        with self._wakeup:
            if self._closed:
                raise Unavailable("the model was unloaded")
            self._jobs.append(job)
            self._on_depth(1)
            self._wakeup.notify()
        # OpenVINO cannot be interrupted, so only a job that still waits can time out.
        timer = self._loop.call_later(deadline - now, self._expire, job)
        try:
            return await job.future
        finally:
            timer.cancel()
            if job.waiting:
                self._withdraw(job)

    def close(self) -> None:
        """Blocks until the jobs that were accepted have run."""
        with self._wakeup:
            self._closed = True
            self._wakeup.notify_all()
        for thread in self._threads:
            thread.join()

    def _expire(self, job: _Job) -> None:
        if self._withdraw(job) and not job.future.done():
            job.future.set_exception(TimedOut.in_queue())

    def _withdraw(self, job: _Job) -> bool:
        with self._wakeup:
            if not job.waiting:
                return False
            job.waiting = False
            self._jobs.remove(job)
            self._on_depth(-1)
            return True

    def _work(self, lane: int) -> None:
        while self._work_once(lane):
            pass

    def _work_once(self, lane: int) -> bool:
        with self._wakeup:
            while not (self._jobs and self._may_start()):
                if self._closed:
                    return False  # A lane that is still running takes what is left.
                self._wakeup.wait()
            jobs = self._take()
            self._running += 1
            _busy[self, lane] = self._runner.lane_threads
            if self._jobs:
                self._wakeup.notify()
        outcomes = self._run_together(lane, jobs) if len(jobs) > 1 else None
        if outcomes:
            self._loop.call_soon_threadsafe(_deliver, outcomes)
        else:
            for job in jobs:
                self._loop.call_soon_threadsafe(
                    _deliver, [(job, self._run_alone(lane, job))]
                )
        with self._wakeup:
            self._running -= 1
            del _busy[self, lane]
        return True

    def _may_start(self) -> bool:
        wanted = sum(_busy.copy().values()) + self._runner.lane_threads
        return not self._running or wanted <= self._cpus

    def _take(self) -> list[_Job]:
        first = self._jobs.popleft()
        jobs, room = [first], self._max_rows - first.rows
        if first.key is not None:
            passed = []
            while self._jobs and room > 0:
                job = self._jobs.popleft()
                if job.key == first.key and job.rows <= room:
                    jobs.append(job)
                    room -= job.rows
                else:
                    passed.append(job)
            self._jobs.extendleft(reversed(passed))
        for job in jobs:
            job.waiting = False
        self._on_depth(-len(jobs))
        return jobs

    def _run_alone(self, lane: int, job: _Job) -> Result | RequestError:
        token = request_id.set(job.request_id)
        started = time.monotonic()
        try:
            answer = self._runner.run(lane, job.inputs)
        except Exception as error:
            return as_request_error(error)
        finally:
            request_id.reset(token)
        return self._result(job, answer, started, job.rows)

    def _run_together(self, lane: int, jobs: list[_Job]) -> list[_Outcome] | None:
        """None if anything goes wrong: alone, each job gets its own answer or error."""
        started, rows = time.monotonic(), sum(job.rows for job in jobs)
        try:
            inputs = {
                name: np.concatenate([job.inputs[name] for job in jobs])
                for name in jobs[0].inputs
            }
            outputs = self._runner.run(lane, inputs, together=True).outputs
        except Exception:
            return None
        if any(array.shape[:1] != (rows,) for array in outputs.values()):
            return None
        outcomes: list[_Outcome] = []
        end = 0
        for job in jobs:
            start, end = end, end + job.rows
            own = Answer({name: array[start:end] for name, array in outputs.items()})
            outcomes.append(
                (job, self._result(job, own, started, 0 if start else rows))
            )
        return outcomes

    def _result(self, job: _Job, answer: Answer, started: float, rows: int) -> Result:
        return Result(
            answer.outputs,
            started - job.queued_at,
            time.monotonic() - started,
            self._runner.placement,
            rows,
            answer.diverted,
        )


def _batch_key(inputs: Tensors) -> tuple[_Shapes | None, int]:
    """What must match for requests to be stacked, and this request's rows."""
    counts = {array.shape[0] if array.ndim else 0 for array in inputs.values()}
    if len(counts) != 1 or 0 in counts:
        return None, 1
    return {name: array.shape[1:] for name, array in inputs.items()}, counts.pop()


def _deliver(outcomes: list[_Outcome]) -> None:
    for job, outcome in outcomes:
        if job.future.done():
            continue
        if isinstance(outcome, Result):
            job.future.set_result(outcome)
        else:
            job.future.set_exception(outcome)
