"""The queue of one model, and the instances that empty it in batches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable

from ..core.errors import TimedOut, Unavailable
from ..core.messages import InferResult
from ..core.tensors import Tensors
from ..engine.runner import Runner
from .coalescer import Coalescer
from .jobs import Job, batch_key, deliver, run_jobs

# Seconds between looks for requests whose time is up.
_SWEEP = 0.05
# Work that takes longer than this is shared out among the idle instances.
_WORTH_SHARING = 0.005
_RISE = 1.1

# The threads at work in each busy instance of this process, whatever its model.
_busy: dict[object, int] = {}


class Scheduler:
    """A batch forms only when an instance is free, from the waiting jobs.

    Every model may always use one instance, so a busy model cannot starve a quiet one. It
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
        self._cpus = max(cpus, runner.instances * runner.instance_threads)
        # The event loop's own.
        self._loop = asyncio.get_running_loop()
        self._gathering = Coalescer(max_batch_size, self._enqueue)
        self._sweeper: asyncio.TimerHandle | None = None
        self._pending = 0
        # Shared with the instances.
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
        # The bell of each sleeping instance. The last to sleep has the warmest cache.
        self._asleep: list[threading.Lock] = []
        self._running, self._seconds_a_row, self._closed = 0, 0.0, False
        self._threads = [
            threading.Thread(
                target=self._work, args=[instance], name="instance", daemon=True
            )
            for instance in range(runner.instances)
        ]
        for thread in self._threads:
            thread.start()

    async def run(
        self, identifier: str, inputs: Tensors, deadline: float
    ) -> InferResult:
        key, rows = batch_key(inputs)
        future = self._loop.create_future()
        job = Job(identifier, inputs, key, rows, time.monotonic(), deadline, future)
        self._gathering.add(job, self._pending > 0, self._seconds_a_row)
        self._pending += 1
        try:
            result: InferResult = await future
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            self._pending -= 1
        if result.batch_rows:
            # Quick to fall and slow to rise: a run's time includes its waits for the
            # interpreter, and smaller batches would only make those worse.
            seen = result.run_seconds / result.batch_rows
            self._seconds_a_row = min(seen, self._seconds_a_row * _RISE or seen)
        return result

    def close(self) -> None:
        """Blocks until the jobs that were accepted have run."""
        with self._lock:
            self._closed = True
            while self._asleep:
                self._wake_one()
        for thread in self._threads:
            thread.join()

    def _enqueue(self, jobs: list[Job]) -> None:
        with self._lock:
            if self._closed:
                deliver([(job, Unavailable("the model was unloaded")) for job in jobs])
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
        deliver([(job, TimedOut.in_queue()) for job in late])
        self._sweeper = self._loop.call_later(_SWEEP, self._sweep) if jobs else None

    def _withdraw(self, job: Job) -> bool:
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

    def _work(self, instance: int) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            with self._lock:
                if _busy.pop(bell, None):
                    self._running -= 1
                jobs = self._take() if self._jobs and self._may_start() else None
                if jobs:
                    self._running += 1
                    _busy[bell] = self._runner.instance_threads
                    if self._jobs:
                        self._wake_one()
                elif self._closed:
                    return  # An instance that is still running takes what is left.
                else:
                    self._asleep.append(bell)
            if jobs:
                self._answer(instance, jobs)
            else:
                bell.acquire()

    def _may_start(self) -> bool:
        if not self._running:
            return True
        return sum(_busy.copy().values()) + self._runner.instance_threads <= self._cpus

    def _take(self) -> list[Job]:
        most, waiting = self._max_rows, len(self._jobs) * self._jobs[0].rows
        if waiting * self._seconds_a_row > _WORTH_SHARING:
            most = min(most, -(-waiting // (self._runner.instances - self._running)))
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

    def _answer(self, instance: int, jobs: list[Job]) -> None:
        now = time.monotonic()
        if late := [(job, TimedOut.in_queue()) for job in jobs if job.deadline <= now]:
            self._loop.call_soon_threadsafe(deliver, late)
            jobs = [job for job in jobs if job.deadline > now]
        for outcomes in run_jobs(self._runner, instance, jobs):
            self._loop.call_soon_threadsafe(deliver, outcomes)
