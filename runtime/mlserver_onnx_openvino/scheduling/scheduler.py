"""The queue of one model, and the threads that run its jobs in batches."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence

from ..core.errors import TimedOut, Unavailable
from ..core.messages import InferResult, Statistics
from ..core.runs import current_call
from ..core.tensors import Tensors
from ..engine.runner import Runner
from .coalescer import Coalescer
from .jobs import Completion, Job, complete, run_jobs
from .policy import BatchPolicy
from .run_times import RunTimes
from .text_runs import TextCompletion, TextModel, TextRunner
from .texts import Text, TextJob, TextLimits, TextQueue

# How often the queue is searched for jobs that have passed their deadline.
_EXPIRY_INTERVAL_SECONDS = 0.05
# More work than this is shared among the idle instances, and never runs on the loop.
_WORTH_A_THREAD_SECONDS = 0.005
# Handing a batch to a thread costs a wake-up and a wait for the GIL, and moves its
# inputs to another core's cache. A batch runs on the event loop itself if it takes less
# than that, plus about what the event loop spends on each of its requests anyway.
_HANDOVER_SECONDS, _HANDOVER_SECONDS_A_BYTE = 0.0002, 0.5e-9
_INLINE_SECONDS_A_JOB = 0.0001

# For each busy instance in this process, of any model: how many threads it uses.
_busy_threads: dict[object, int] = {}


class Scheduler:
    """Takes a graph's inputs on the event loop, and returns its outputs there.

    Each instance of the model has a thread. When one is free, it forms a batch from the
    jobs that are queued at that moment, so the size of batches follows the load. A
    very quick batch is run on the event loop instead, if all instances are idle.

    The texts of a text task have a queue of their own, and share the instances.

    A model may always use one instance, so a busy model cannot starve a quiet one. It
    uses more only while all models together stay within `cpus` threads.
    """

    def __init__(
        self,
        runner: Runner,
        policy: BatchPolicy,
        cpus: int,
        texts: tuple[TextModel, TextLimits] | None = None,
    ) -> None:
        self._runner, self._policy = runner, policy
        self._cpus = max(cpus, runner.instances * runner.instance_threads)
        self._times = RunTimes()
        self._counts = Counter(batch_reruns=0)
        # A thread's CPU time leaves out its waits for the GIL, and others' work too.
        self._clock = time.thread_time if runner.computes_on_caller else time.monotonic
        # These are changed only on the event loop's thread, so they need no lock.
        self._loop = asyncio.get_running_loop()
        self._coalescer = Coalescer(policy.capacity, self._submit)
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._pending = 0
        # These are shared with the instances' threads, under the lock.
        self._lock = threading.Lock()
        self._queue: deque[Job] = deque()
        self._texts = TextQueue(texts[1] if texts else TextLimits(1, 1, pads=False))
        self._text_runner = TextRunner(runner, texts[0]) if texts else None
        # The cost of the batch of each instance that is running one.
        self._running: dict[int, int] = {}
        self._closed = self._is_turn_of_texts = False
        # One wake-up lock for each idle thread. The last has the warmest CPU cache.
        self._idle: list[threading.Lock] = []
        self._threads = [
            threading.Thread(target=self._work, args=[n], name="instance", daemon=True)
            for n in range(runner.instances)
        ]
        for thread in self._threads:
            thread.start()

    async def run(
        self, request_id: str, inputs: Tensors, deadline: float
    ) -> InferResult:
        """A job that is cancelled or passes its deadline while queued is not run."""
        key = self._policy.key(inputs)
        cost = 1 if key is None else self._policy.cost(inputs)
        future: asyncio.Future[InferResult] = self._loop.create_future()
        now, call = time.monotonic(), current_call.get()
        job = Job(request_id, inputs, key, cost, now, deadline, future, call)
        self._coalescer.add(job, now, self._pending > 0)
        self._pending += 1
        try:
            return await future
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            self._pending -= 1

    async def run_texts(
        self, request_id: str, texts: Sequence[Text], deadline: float
    ) -> InferResult:
        """As `run`, for a text task. The deadline is for the first of the runs."""
        job = TextJob(request_id, texts, current_call.get(), self._loop.create_future())

        def expire() -> None:
            with self._lock:
                if job.started_at is None:
                    self._texts.remove(job)
                    complete([(job, TimedOut.in_queue())])

        with self._lock:
            if self._closed:
                raise Unavailable("the model was unloaded")
            self._texts.add(job)
            self._wake_one()
        timer = self._loop.call_later(max(deadline - job.queued_at, 0), expire)
        try:
            return await job.future
        finally:
            timer.cancel()
            with self._lock:
                self._texts.remove(job)

    def estimate(self, key: Hashable) -> float:
        """The seconds for each unit of cost, or 0 if nothing with this key has run."""
        return self._times.estimate(key, 1)

    def statistics(self) -> Statistics:
        return Statistics(len(self._queue) + len(self._texts.jobs), self._counts.copy())

    def close(self) -> None:
        """Blocks until the jobs that were accepted have run."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._wake_one()
        for thread in self._threads:
            thread.join()

    def _submit(self, jobs: list[Job]) -> None:
        if not (jobs := [job for job in jobs if not job.future.done()]):
            return
        with self._lock:
            if self._closed:
                complete([(job, Unavailable("the model was unloaded")) for job in jobs])
                return
            # Only this thread adds jobs, so idle instances stay idle while it runs one.
            if not (
                self._queue or self._running or self._texts.jobs
            ) and self._is_quick(jobs):
                for completions in self._run_batch(0, jobs):
                    complete(completions)
                return
            for job in jobs:
                job.queued = True
            self._queue += jobs
            self._wake_one()
        if self._expiry_timer is None:
            self._schedule_expiry()

    def _is_quick(self, jobs: list[Job]) -> bool:
        """Whether the jobs are one batch that is cheaper to run than to hand over."""
        first, cost = jobs[0], 0
        if first.key is None or not self._runner.time_follows_shapes:
            return False
        for job in jobs:
            if job.key != first.key:
                return False
            cost += job.cost
        if len(jobs) > 1 and cost > self._policy.capacity:
            return False
        size = sum(array.nbytes for array in first.inputs.values()) * cost / first.cost
        budget = _HANDOVER_SECONDS + size * _HANDOVER_SECONDS_A_BYTE
        budget = min(
            budget + len(jobs) * _INLINE_SECONDS_A_JOB, _WORTH_A_THREAD_SECONDS
        )
        return 0 < self._times.estimate(first.key, cost) <= budget

    def _schedule_expiry(self) -> None:
        self._expiry_timer = self._loop.call_later(
            _EXPIRY_INTERVAL_SECONDS, self._expire
        )

    def _expire(self) -> None:
        """OpenVINO cannot be interrupted, so only a queued job can time out."""
        with self._lock:
            now, jobs = time.monotonic(), list(self._queue)
        late = [job for job in jobs if job.deadline <= now and self._withdraw(job)]
        complete([(job, TimedOut.in_queue()) for job in late])
        self._expiry_timer = None
        if jobs:
            self._schedule_expiry()

    def _withdraw(self, job: Job) -> bool:
        with self._lock:
            if not job.queued:
                return False
            job.queued = False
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
                runs = self._take(instance) if self._may_start() else None
                if runs:
                    _busy_threads[wakeup] = self._runner.instance_threads
                    if self._queue or self._texts.jobs:
                        self._wake_one()
                elif self._closed:
                    return  # An instance that is still running takes what is left.
                else:
                    self._idle.append(wakeup)
            if runs:
                for completions in runs:
                    if completions:
                        self._loop.call_soon_threadsafe(complete, completions)
            else:
                wakeup.acquire()

    def _take(
        self, instance: int
    ) -> Iterator[list[Completion]] | Iterator[list[TextCompletion]] | None:
        """Take a batch under the lock. It runs when the result is iterated over."""
        # While both queues have work, they take turns.
        self._is_turn_of_texts = not (self._queue and self._is_turn_of_texts)
        if self._text_runner and self._texts.jobs and self._is_turn_of_texts:
            instances = self._runner.instances
            idle = instances - len(self._running)  # This one is still among them.
            self._running[instance] = 0
            if self._texts.runs_alone:
                series = self._texts.take_series(instances)
                return self._text_runner.run_series(instance, series)
            batch = self._texts.take(idle)
            return self._text_runner.run(instance, batch, self._count_rerun)
        if not self._queue:
            return None
        jobs = self._take_batch()
        self._running[instance] = sum(job.cost for job in jobs)
        return self._run_batch(instance, jobs)

    def _may_start(self) -> bool:
        if not self._running:
            return True
        in_use = sum(_busy_threads.copy().values())
        return in_use + self._runner.instance_threads <= self._cpus

    def _take_batch(self) -> list[Job]:
        """The oldest job, and as many with its key as fit. Others keep their order."""
        queue, capacity = self._queue, self._policy.capacity
        backlog = len(queue) * queue[0].cost
        if self._times.estimate(queue[0].key, backlog) > _WORTH_A_THREAD_SECONDS:
            # Take an even share of all the work, both queued and running. Otherwise one
            # instance may go on with large batches, and another with single requests.
            instances, work = (
                self._runner.instances,
                backlog + sum(self._running.values()),
            )
            idle = instances - len(self._running)
            capacity = min(capacity, -(-work // instances), -(-backlog // idle))
        first = queue.popleft()
        jobs, room = [first], capacity - first.cost
        if first.key is not None:
            skipped = []
            while queue and room > 0:
                job = queue.popleft()
                if job.key == first.key and job.cost <= room:
                    jobs.append(job)
                    room -= job.cost
                else:
                    skipped.append(job)
            queue.extendleft(reversed(skipped))
        for job in jobs:
            job.queued = False
        return jobs

    def _run_batch(self, instance: int, jobs: list[Job]) -> Iterator[list[Completion]]:
        now = time.monotonic()
        if late := [job for job in jobs if job.deadline <= now]:
            yield [(job, TimedOut.in_queue()) for job in late]
            jobs = [job for job in jobs if job.deadline > now]
        started, runner, policy = self._clock(), self._runner, self._policy
        for completions in run_jobs(runner, policy, instance, jobs, self._count_rerun):
            job, result = completions[0]
            # A failed run may have ended early, so it says nothing about the others.
            if isinstance(result, InferResult):
                took = self._clock() - started
                self._times.observe(job.key, result.batch_rows[0], took)
            yield completions
            started = self._clock()

    def _count_rerun(self) -> None:
        self._counts["batch_reruns"] += 1
