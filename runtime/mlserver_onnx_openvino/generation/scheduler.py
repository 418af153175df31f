"""The thread that makes the tokens of all of a model's requests."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from ..core.errors import (
    RequestError,
    TimedOut,
    Unavailable,
    as_request_error,
    panics_as_errors,
)
from ..core.logs import request_id
from ..core.messages import Statistics
from ..core.runs import active_runs
from ..core.tensors import Array
from .cache_manager import Batch, KVCacheManager, rows_of
from .decoder import Decoder
from .jobs import GenerationJob, Update
from .sequence import Sequence

_Message = tuple[GenerationJob, Update | RequestError]


# How often an idle loop looks whether the callers of paused jobs have caught up.
_PAUSED_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Limits:
    sequences: int
    # Of all caches together. Each sequence that is submitted must fit by itself.
    cache_bytes: float
    # Between two steps, the prefills stop once they have run this many tokens.
    prefill_tokens: int
    keeps_prefixes: bool = True


class GenerationScheduler:
    """Each turn gives waiting sequences a place, runs some prefill, and takes a step.

    The event loop calls `submit`, and gets each job's updates in its
    queue. Jobs share the places evenly: one that has more than its share gives some up
    for another. Caches are not reserved in advance, and places are also given up when
    the caches outgrow their budget, or when a stream's caller stops reading. A sequence
    that loses its place is prefilled again, from the prefix cache if it is still there.
    """

    def __init__(
        self,
        decoder: Decoder,
        weight_bytes: int,
        limits: Limits,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._decoder = decoder
        self._limits = limits
        self._event_loop = loop
        self._caches = KVCacheManager(
            decoder, weight_bytes, limits.cache_bytes, limits.keeps_prefixes
        )
        # None asks the thread to end.
        self._arrivals = queue.SimpleQueue[GenerationJob | None]()
        # The jobs that have waiting sequences. They take turns.
        self._waiting = deque[GenerationJob]()
        # The sequences that have a place, and those of them that are in their prefill.
        self._active = self._caches.sequences
        self._prefilling = deque[Sequence]()
        # Set from a preemption until an older sequence ends. Preempted sequences wait
        # meanwhile, so that no prefill is in vain.
        self._is_full = False
        self._is_closed = False
        self._closing = threading.Lock()
        self._counts = Counter[str](batch_reruns=0, preemptions=0)
        self._thread = threading.Thread(target=self._run, name="decoder", daemon=True)
        self._thread.start()

    def submit(self, job: GenerationJob) -> None:
        with self._closing:
            if self._is_closed:
                raise Unavailable("the model was unloaded")
            self._arrivals.put(job)

    def statistics(self) -> Statistics:
        queued = len(self._waiting) + self._arrivals.qsize()
        counts = self._counts.copy()
        prefixes = self._caches.prefixes
        counts["prefix_cache_evictions"] = prefixes.evictions
        return Statistics(queued, counts, prefixes.size)

    def close(self) -> None:
        """Fails all jobs, and blocks until the current step has ended."""
        with self._closing:
            self._is_closed = True
            self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._receive():
            try:
                self._drop_ended()
                self._admit()
                self._prefill()
                self._step_all()
            except Exception as error:
                # Nothing says whose fault it was, and no caller may be left waiting.
                self._fail_all(as_request_error(error))
        self._fail_all(Unavailable("the model was unloaded"))

    def _receive(self) -> bool:
        """Waits while there is no work. False once the loop has been closed."""
        while not (self._arrivals.empty() and self._has_work()):
            patience = _PAUSED_POLL_SECONDS if self._waiting else None
            try:
                job = self._arrivals.get(timeout=patience)
            except queue.Empty:
                break
            if job is None:
                return False
            self._waiting.append(job)
        return True

    def _has_work(self) -> bool:
        return bool(self._active) or any(not job.is_paused for job in self._waiting)

    def _drop_ended(self) -> None:
        now = time.monotonic()
        for job in self._waiting:
            job.is_paused &= not job.updates.empty()
            if job.started_at is None and job.deadline < now:
                self._fail(job, TimedOut.in_queue())
        self._waiting = deque(job for job in self._waiting if not job.is_over)
        for sequence in self._active[::-1]:
            if sequence.is_finished or sequence.job.is_over:
                self._release(sequence)
                self._is_full &= sequence.has_overtaken
            elif sequence.job.is_paused or sequence.job.is_far_ahead:
                self._requeue(sequence)
                sequence.job.is_paused = True
                self._is_full = False

    def _admit(self) -> None:
        """The job with the fewest places goes first, and else the longest waiting.

        If that one does not fit, later ones that do may overtake it. They give their
        places back as soon as it would fit without them, so it waits no longer.
        """
        self._is_full &= any(not sequence.has_overtaken for sequence in self._active)
        while ready := [job for job in self._waiting if not job.is_paused]:
            places = Counter(sequence.job for sequence in self._active)
            job = min(ready, key=places.__getitem__)
            if not self._make_room(job, places):
                self._admit_overtakers(job, ready)
                return
            self._start_next(job, has_overtaken=False)

    def _make_room(self, job: GenerationJob, places: Counter[GenerationJob]) -> bool:
        """Returns whether the job's next sequence fits, perhaps after preemptions."""
        sequence = job.waiting[0]
        if not (self._is_full and sequence.was_preempted):
            overtakers = [
                other
                for other in self._active
                if other.has_overtaken and other.job.received_at > job.received_at
            ]
            others = [other for other in self._active if other not in overtakers]
            if self._fits([*others, sequence]):
                while not self._fits([*self._active, sequence]):
                    self._preempt(overtakers.pop())
                return True
        while self._active:
            richest = self._least_deserving()
            if places[richest.job] < places[job] + 2:
                return False
            self._preempt(richest)
            places[richest.job] -= 1
            if self._fits([*self._active, sequence]):
                return True
        return True

    def _admit_overtakers(
        self, blocked: GenerationJob, ready: list[GenerationJob]
    ) -> None:
        """Each job that came after the blocked one may start one more sequence."""
        spare_rows = self._limits.sequences - rows_of(self._active)
        spare_bytes = self._limits.cache_bytes - self._caches.used_bytes(self._active)
        for job in ready if spare_rows > 0 else ():
            batch = [job.waiting[0]]
            if job.received_at <= blocked.received_at or batch[0].was_preempted:
                continue
            rows = rows_of(batch)
            size = self._caches.bytes_of(batch)
            if rows <= spare_rows and size <= spare_bytes:
                self._start_next(job, has_overtaken=True)
                spare_rows -= rows
                spare_bytes -= size

    def _start_next(self, job: GenerationJob, has_overtaken: bool) -> None:
        job.started_at = job.started_at or time.monotonic()
        sequence = job.waiting.popleft()
        sequence.has_overtaken = has_overtaken
        self._start_prefill(sequence)
        self._waiting.remove(job)
        if job.waiting:
            self._waiting.append(job)

    def _fits(self, sequences: list[Sequence]) -> bool:
        return (
            rows_of(sequences) <= self._limits.sequences
            and self._caches.used_bytes(sequences) <= self._limits.cache_bytes
        )

    def _least_deserving(self) -> Sequence:
        """The newest sequence of the jobs that have the most places."""
        places = Counter(sequence.job for sequence in self._active)
        return max(reversed(self._active), key=lambda sequence: places[sequence.job])

    def _start_prefill(self, sequence: Sequence, is_exact: bool = False) -> None:
        self._caches.allocate(sequence, is_exact)
        self._prefilling.append(sequence)

    def _prefill(self) -> None:
        """Jobs take turns, so that long or many prompts do not hold up a short one."""
        room = self._limits.prefill_tokens
        while self._prefilling and room > 0:
            sequence = self._prefilling.popleft()
            if sequence.job.is_over or sequence.prefill is None:
                continue
            try:
                with _as_run([sequence]):
                    tokens_read, sequence.cache, logits = next(sequence.prefill)
            except Exception as error:
                self._fail(sequence.job, as_request_error(error))
                continue
            room -= tokens_read
            if sequence.cache is None or logits is None:
                self._prefilling.appendleft(sequence)
            else:
                self._end_prefill(sequence, logits)
            job = sequence.job
            self._prefilling = deque(
                sorted(self._prefilling, key=lambda s: s.job is job)
            )

    def _end_prefill(self, sequence: Sequence, logits: Array) -> None:
        """The other choices for its prompt start from the same run."""
        layout = self._decoder.layout
        job = sequence.job
        sequence.prefill = None
        if job.started_at and not job.prefill_seconds:
            job.prefill_seconds = time.monotonic() - job.started_at
        choices = [sequence]
        for other in list(self._prefilling) if layout.takes_batches else ():
            is_new = not (sequence.output_ids or other.output_ids or other.runs_alone)
            if is_new and other.spec.prompt is sequence.spec.prompt:
                self._prefilling.remove(other)
                self._caches.fork(sequence, other)
                choices.append(other)
        self._advance(choices, logits, 0 if sequence.is_exact else layout.tie_margin)

    def _step_all(self) -> None:
        self._drop_ended()
        while (spare := self._caches.spare_bytes()) < 0 and len(self._active) > 1:
            self._preempt(self._least_deserving())
            self._is_full = True
        for batch in self._caches.plan(self._active, spare):
            self._step(batch)

    def _step(self, batch: Batch) -> None:
        try:
            with _as_run(batch):
                cache = self._caches.gather(batch)
                placed = (zip(s.rows, s.next_ids, strict=True) for s in batch)
                tokens = [token for _, token in sorted(itertools.chain(*placed))]
                logits = self._decoder.step(cache, tokens)
        except Exception as error:
            if len(batch) == 1:
                batch[0].cache = None
                self._fail(batch[0].job, as_request_error(error))
                return
            self._counts["batch_reruns"] += 1
            for sequence in batch:
                sequence.runs_alone = True
                self._start_prefill(sequence)
            return
        batch[0].job.pending.batch_rows.append(len(tokens))
        self._advance(batch, logits, self._decoder.layout.tie_margin)

    def _advance(self, batch: Batch, logits: Array, margin: float) -> None:
        for sequence in batch:
            try:
                with panics_as_errors():
                    has_token = sequence.advance(logits[sequence.rows], margin)
                if not has_token:
                    # Its neighbours' rounding could decide this token. A prefill gives
                    # the same logits whatever else is running, so that decides instead.
                    self._start_prefill(sequence, is_exact=True)
            except Exception as error:
                self._fail(sequence.job, as_request_error(error))
        jobs = dict.fromkeys(sequence.job for sequence in batch)
        self._send([(job, update) for job in jobs if (update := job.take_update())])

    def _preempt(self, sequence: Sequence) -> None:
        self._counts["preemptions"] += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.was_preempted = True
        if (job := sequence.job).waiting:
            self._waiting.remove(job)
        job.waiting.appendleft(sequence)
        self._waiting.appendleft(job)

    def _release(self, sequence: Sequence) -> None:
        self._caches.free(sequence)
        if sequence in self._prefilling:
            self._prefilling.remove(sequence)

    def _fail(self, job: GenerationJob, error: RequestError) -> None:
        if not job.is_over:
            job.is_over = True
            self._send([(job, error)])

    def _fail_all(self, error: RequestError) -> None:
        for job in [*self._waiting, *(sequence.job for sequence in self._active)]:
            self._fail(job, error.rebuilt(error.message))
        self._drop_ended()

    def _send(self, messages: list[_Message]) -> None:
        # The event loop may have closed, if the process is ending.
        with contextlib.suppress(RuntimeError):
            if messages:
                self._event_loop.call_soon_threadsafe(_deliver, messages)


def _deliver(messages: list[_Message]) -> None:
    for job, message in messages:
        job.updates.put_nowait(message)


@contextlib.contextmanager
def _as_run(batch: Batch) -> Iterator[None]:
    """Shows the block to the watchdog, and marks its log lines with the request ids."""
    jobs = dict.fromkeys(sequence.job for sequence in batch)
    token = request_id.set(",".join(job.request_id for job in jobs))
    active_runs.begin([job.call for job in jobs])
    try:
        yield
    finally:
        active_runs.end()
        request_id.reset(token)
