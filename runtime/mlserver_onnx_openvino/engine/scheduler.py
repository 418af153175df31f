"""The queue of one model, and the lanes that empty it in batches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import RequestError, TimedOut, Unavailable, as_request_error
from ..logs import request_id
from ..messages import Result
from ..signature import Tensors
from .runner import Answer, Runner

_Shapes = dict[str, tuple[int, ...]]

# Seconds between looks for requests whose time is up.
_SWEEP = 0.05
# Work that takes longer than this is worth waking another lane for.
_WORTH_A_LANE = 0.002
# The event loop has nothing else to do when so many turns in a row are this short.
_IDLE_TURN = 0.00005
_IDLE_TURNS = 8
_LONGEST_GATHERING = 0.003
# Requests gather only if two have overlapped this lately: a lone one never waits.
_CROWD_MEMORY = 0.05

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
    deadline: float
    future: asyncio.Future[Result]
    waiting: bool = False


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
        self._arrived: list[_Job] = []
        self._sweeper: asyncio.TimerHandle | None = None
        self._seconds_a_row = self._crowded_until = 0.0
        self._pending = 0
        self._lock = threading.Lock()
        # The bell of each sleeping lane. The last to sleep has the warmest cache.
        self._asleep: list[threading.Lock] = []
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
        job = _Job(
            identifier, inputs, key, rows, now, deadline, self._loop.create_future()
        )
        if now >= deadline:
            raise TimedOut.in_queue()
        if self._pending:
            self._crowded_until = now + _CROWD_MEMORY
        self._arrived.append(job)
        if now > self._crowded_until:
            self._enqueue()
        elif len(self._arrived) == 1:
            self._loop.call_soon(self._collect, now, 0)
        self._pending += 1
        try:
            return await job.future
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            self._pending -= 1

    def close(self) -> None:
        """Blocks until the jobs that were accepted have run."""
        with self._lock:
            self._closed = True
            while self._asleep:
                self._wake_one()
        for thread in self._threads:
            thread.join()

    def _collect(self, since: float, idle_turns: int) -> None:
        """Waking a lane costs more than a small model's row. So while the event loop
        is busy with other requests, those for such a model gather for one wake-up.
        """
        now, arrived = time.monotonic(), self._arrived
        idle_turns = idle_turns + 1 if now - since < _IDLE_TURN else 0
        if (
            arrived
            and idle_turns < _IDLE_TURNS
            and now - arrived[0].queued_at < _LONGEST_GATHERING
            and len(arrived) < self._max_rows
            and len(arrived) * self._seconds_a_row < _WORTH_A_LANE
        ):
            self._loop.call_soon(self._collect, now, idle_turns)
        else:
            self._enqueue()

    def _enqueue(self) -> None:
        jobs, self._arrived = [j for j in self._arrived if not j.future.done()], []
        with self._lock:
            if self._closed:
                _deliver([(job, Unavailable("the model was unloaded")) for job in jobs])
                return
            for job in jobs:
                job.waiting = True
            self._jobs += jobs
            self._on_depth(len(jobs))
            self._wake_one()
        self._sweeper = self._sweeper or self._loop.call_later(_SWEEP, self._sweep)

    def _sweep(self) -> None:
        """OpenVINO cannot be interrupted, so only a job that still waits times out."""
        with self._lock:
            now, jobs = time.monotonic(), list(self._jobs)
        late = [job for job in jobs if job.deadline <= now and self._withdraw(job)]
        _deliver([(job, TimedOut.in_queue()) for job in late])
        self._sweeper = self._loop.call_later(_SWEEP, self._sweep) if jobs else None

    def _withdraw(self, job: _Job) -> bool:
        with self._lock:
            if not job.waiting:
                return False
            job.waiting = False
            self._jobs.remove(job)
            self._on_depth(-1)
            return True

    def _wake_one(self) -> None:
        if self._asleep:
            self._asleep.pop().release()

    def _work(self, lane: int) -> None:
        bell, key = threading.Lock(), object()
        bell.acquire()
        while True:
            with self._lock:
                if _busy.pop(key, None):
                    self._running -= 1
                jobs = self._take() if self._jobs and self._may_start() else None
                if jobs:
                    self._running += 1
                    _busy[key] = self._runner.lane_threads
                    if self._jobs:
                        self._wake_one()
                elif self._closed:
                    return  # A lane that is still running takes what is left.
                else:
                    self._asleep.append(bell)
            if jobs:
                self._answer(lane, jobs)
            else:
                bell.acquire()

    def _answer(self, lane: int, jobs: list[_Job]) -> None:
        now = time.monotonic()
        if late := [(job, TimedOut.in_queue()) for job in jobs if job.deadline <= now]:
            self._loop.call_soon_threadsafe(_deliver, late)
            jobs = [job for job in jobs if job.deadline > now]
        outcomes = self._run_together(lane, jobs) if len(jobs) > 1 else None
        if outcomes:
            self._loop.call_soon_threadsafe(_deliver, outcomes)
        else:
            for job in jobs:
                self._loop.call_soon_threadsafe(
                    _deliver, [(job, self._run_alone(lane, job))]
                )

    def _may_start(self) -> bool:
        if not self._running:
            return True
        return sum(_busy.copy().values()) + self._runner.lane_threads <= self._cpus

    def _take(self) -> list[_Job]:
        most, waiting = self._max_rows, len(self._jobs) * self._jobs[0].rows
        if waiting * self._seconds_a_row > _WORTH_A_LANE:
            # Leave each idle lane its share.
            most = min(most, -(-waiting // (self._runner.lanes - self._running)))
        first = self._jobs.popleft()
        jobs, room = [first], most - first.rows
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
        seconds = time.monotonic() - started
        if rows:
            self._seconds_a_row = seconds / rows
        return Result(
            answer.outputs,
            started - job.queued_at,
            seconds,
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


def _deliver(outcomes: Sequence[_Outcome]) -> None:
    for job, outcome in outcomes:
        if job.future.done():
            continue
        if isinstance(outcome, Result):
            job.future.set_result(outcome)
        else:
            job.future.set_exception(outcome)
