"""The queue of one model, and the threads that run its jobs in batches."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..core.errors import TimedOut, Unavailable
from ..core.messages import InferResult, Statistics
from ..core.runs import current_call
from ..core.tensors import Tensors
from ..engine.runner import WIDE, Runner
from ..engine.wide_instance import MIN_SECONDS, WideInstance
from .coalescer import Coalescer
from .jobs import Batch, BatchPolicy, Job, Occupancy
from .rows import WORTH_A_THREAD_SECONDS, RowBatching
from .run_times import RunTimes
from .runs import Outcome, complete, fail, run_batch

# How often the queue is searched for jobs that have passed their deadline.
_EXPIRY_SECONDS = 0.05
# Handing a batch to a thread costs a wake-up and a wait for the GIL, and moves its
# inputs to another core's cache. A batch runs on the event loop itself if it takes less
# than that, plus about what the event loop spends on each of its requests anyway.
_HANDOVER_SECONDS = 0.0002
_HANDOVER_SECONDS_PER_BYTE = 0.5e-9
_INLINE_SECONDS_PER_JOB = 0.0001

# For each busy instance in this process, of any model: how many threads it uses.
_busy_threads: dict[object, int] = {}


class Scheduler:
    """Takes a graph's inputs on the event loop, and returns its outputs there.

    Each instance of the model has a thread. When one is free, it forms a batch from the
    jobs that are queued at that moment, so the size of batches follows the load. A
    very quick batch is run on the event loop instead, if all instances are idle. A job
    that is alone runs on the wide instance, if there is one and the cores are idle.

    A model may always use one instance, so a busy model cannot starve a quiet one. It
    uses more only while all models together stay within `cpus` threads.
    """

    def __init__(
        self,
        runner: Runner,
        policy: RowBatching,
        cpus: int,
        loop: asyncio.AbstractEventLoop,
        wide: WideInstance,
    ) -> None:
        self._runner = runner
        self._wide = wide
        self._policy = policy
        self._cpus = max(cpus, runner.instances * runner.instance_threads)
        self._times = RunTimes()
        self._counts = Counter(batch_reruns=0)
        # A thread's CPU time leaves out its waits for the GIL, and others' work too.
        self._clock = time.thread_time if runner.computes_on_caller else time.monotonic
        # These are changed only on the event loop's thread, so they need no lock.
        self._loop = loop
        self._coalescer = Coalescer(policy.capacity, self._submit, loop)
        self._timer: asyncio.TimerHandle | None = None
        self._pending = 0
        # For each of the last two jobs, whether it has arrived beside another.
        self._had_company = (False, False)
        # These are shared with the instances' threads, under the lock.
        self._lock = threading.Lock()
        self._queue: deque[Job] = deque()
        # The cost of the batch of each instance that is running one.
        self._running: dict[int, int] = {}
        self._closed = False
        # One wake-up lock for each idle thread. The last has the warmest CPU cache.
        self._idle: list[threading.Lock] = []
        self._threads = [
            threading.Thread(target=self._work, args=[n], name="instance", daemon=True)
            for n in range(runner.instances)
        ]
        for thread in self._threads:
            thread.start()

    async def run(self, id: str, inputs: Tensors, deadline: float) -> InferResult:
        """A job that is cancelled or passes its deadline while queued is not run."""
        job = self._new_job(id, self._policy, (inputs,), deadline)
        self._coalescer.add(job, job.queued_at, self._pending > 0)
        self._pending += 1
        try:
            result, (outputs,) = await job.future
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            self._pending -= 1
        result.outputs = outputs
        return result

    async def run_items(
        self, id: str, policy: BatchPolicy, items: Sequence[Any], deadline: float
    ) -> tuple[InferResult, Sequence[Any]]:
        """Runs like `run`, under another policy, and returns a result for each item."""
        job = self._new_job(id, policy, items, deadline)
        self._pending += 1
        try:
            self._submit([job])
            return await job.future
        finally:
            self._pending -= 1
            if job.waiting:
                self._withdraw(job)

    def estimate(self, key: Hashable) -> float:
        """Returns the seconds for each unit of cost, or 0 if nothing with this key has
        run.
        """
        return self._times.estimate(key, 1)

    def statistics(self) -> Statistics:
        return Statistics(len(self._queue), self._counts.copy())

    def close(self) -> None:
        """Blocks until the jobs that were accepted have run."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._wake_one()
        for thread in self._threads:
            thread.join()

    def _new_job(
        self, id: str, policy: BatchPolicy, items: Sequence[Any], deadline: float
    ) -> Job:
        future = self._loop.create_future()
        call = current_call.get()
        job = Job(id, policy, items, time.monotonic(), deadline, future, call)
        policy.weigh(job)
        self._had_company = (self._had_company[1], self._pending > 0)
        return job

    def _submit(self, jobs: list[Job]) -> None:
        jobs = [job for job in jobs if not job.future.done()]
        if not jobs:
            return
        with self._lock:
            if self._closed:
                for job in jobs:
                    fail(job, Unavailable("the model was unloaded"))
                return
            # Only this thread adds jobs, so idle instances stay idle while it runs one.
            if not (self._queue or self._running) and self._is_quick(jobs):
                batch = [(job, 0) for job in jobs]
                complete(list(self._run_batch(0, batch)), self._runner.placement)
                return
            self._queue += jobs
            self._wake_one()
        if self._timer is None:
            self._timer = self._loop.call_later(_EXPIRY_SECONDS, self._expire)

    def _is_quick(self, jobs: list[Job]) -> bool:
        """Returns whether the jobs are one batch that is cheaper to run than to hand
        over.
        """
        first = jobs[0]
        cost = 0
        if first.key is None or not self._runner.time_follows_shapes:
            return False
        for job in jobs:
            if job.key != first.key:
                return False
            cost += job.cost
        if len(jobs) > 1 and cost > self._policy.capacity:
            return False
        size = (
            sum(array.nbytes for array in first.items[0].values()) * cost / first.cost
        )
        budget = _HANDOVER_SECONDS + size * _HANDOVER_SECONDS_PER_BYTE
        budget = min(
            budget + len(jobs) * _INLINE_SECONDS_PER_JOB, WORTH_A_THREAD_SECONDS
        )
        return 0 < self._times.estimate(first.key, cost) <= budget

    def _expire(self) -> None:
        """OpenVINO cannot be interrupted, so only a queued job can time out."""
        with self._lock:
            now = time.monotonic()
            jobs = list(self._queue)
        for job in jobs:
            if job.deadline <= now and not job.started_at and self._withdraw(job):
                fail(job, TimedOut.in_queue())
        self._timer = None
        if jobs:
            self._timer = self._loop.call_later(_EXPIRY_SECONDS, self._expire)

    def _withdraw(self, job: Job) -> bool:
        with self._lock:
            if job not in self._queue:
                return False
            self._queue.remove(job)
            return True

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().release()

    def _work(self, instance: int) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        while True:
            with self._lock:
                _busy_threads.pop(wakeup, None)
                self._running.pop(instance, None)
                batches = self._take(instance)
                if batches:
                    is_alone = self._is_alone(batches)
                    _busy_threads[wakeup] = self._runner.instance_threads
                    if self._queue:
                        self._wake_one()
                elif self._closed:
                    return  # An instance that is still running takes what is left.
                else:
                    self._idle.append(wakeup)
            if not batches:
                pause = self._wide.pause_before_timing() if instance == 0 else None
                if not wakeup.acquire(timeout=-1 if pause is None else pause):
                    self._time_wide(instance, wakeup)
                continue
            if is_alone:
                # If no pause has come, the machine is quiet while this caller waits.
                self._wide.time_if_due(instance)
            chosen = WIDE if is_alone and self._wide.is_usable() else instance
            outcomes = (o for b in batches for o in self._run_batch(chosen, b))
            # A series of batches is answered at once, which saves wake-ups of the loop.
            groups = [list(outcomes)] if len(batches) > 1 else ([o] for o in outcomes)
            for group in groups:
                self._loop.call_soon_threadsafe(complete, group, self._runner.placement)

    def _time_wide(self, instance: int, wakeup: threading.Lock) -> None:
        """Uses a pause for a timing that is due.

        Right after a request, that caller's next one would disturb it again.
        """
        with self._lock:
            if wakeup not in self._idle:
                wakeup.acquire()  # A job has just woken this thread.
                return
            self._idle.remove(wakeup)
            if self._running or _busy_threads:
                return
            self._running[instance] = 0
            _busy_threads[wakeup] = self._runner.instance_threads
        self._wide.time_if_due(instance)

    def _is_alone(self, batches: list[Batch]) -> bool:
        """Returns whether the batches that were just taken are all the work there is.

        Under load, the first job after a lull would soon be joined by others. So the
        job before it must have been alone too.
        """
        if any(self._had_company) or self._queue or len(self._running) > 1:
            return False
        job, _ = batches[0][0]
        is_short = job.key and 0 < self._times.estimate(job.key, job.cost) < MIN_SECONDS
        return not (is_short or _busy_threads)

    def _take(self, instance: int) -> list[Batch]:
        if not (self._queue and self._may_start()):
            return []
        load = Occupancy(self._runner.instances, [*self._running.values()], self._times)
        policy = self._queue[0].policy
        batches = policy.take(self._queue, load)
        self._running[instance] = policy.rows(batches[0])
        return batches

    def _may_start(self) -> bool:
        if not self._running:
            return True
        in_use = sum(_busy_threads.copy().values())
        return in_use + self._runner.instance_threads <= self._cpus

    def _run_batch(self, instance: int, batch: Batch) -> Iterator[Outcome]:
        now = time.monotonic()
        for job, index in batch:
            if job.started_at is None and job.deadline > now:
                job.started_at = now
            elif job.started_at is None:
                batch = [pair for pair in batch if pair[0] is not job]
                yield Outcome([(job, index)], TimedOut.in_queue())
        started = self._clock()
        for outcome in run_batch(self._runner, instance, batch, self._count_rerun):
            # A failed run may have ended early, so it says nothing about the others.
            if outcome.rows:
                took = self._clock() - started
                self._times.observe(outcome.batch[0][0].key, outcome.rows, took)
            yield outcome
            if len(outcome.batch) < len(batch):
                started = self._clock()

    def _count_rerun(self) -> None:
        self._counts["batch_reruns"] += 1
