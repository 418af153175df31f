"""The thread that generates the tokens of all of a model's requests."""

import asyncio
import contextlib
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..core.errors import (
    InvalidRequest,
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
from .cache_manager import Batch, KVCacheManager
from .decoder import Decoder
from .jobs import GenerationJob, Update
from .scheduler import Limits, Scheduler, Step
from .sequence import Sequence, Status

_Message = tuple[GenerationJob, Update | RequestError]
# How often an idle engine checks whether the callers of paused jobs have caught up.
_PAUSED_POLL_SECONDS = 0.01


class GenerationEngine:
    """Runs the steps that the scheduler plans, in a thread of its own.

    The event loop calls `submit`, and gets each job's updates in the job's queue.
    """

    def __init__(
        self,
        decoder: Decoder,
        weight_bytes: int,
        limits: Limits,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._decoder = decoder
        self._event_loop = loop
        self._caches = KVCacheManager(
            decoder, weight_bytes, limits.cache_bytes, limits.keeps_prefixes
        )
        self._scheduler = Scheduler(decoder, self._caches, limits)
        # None asks the thread to end.
        self._arrivals = queue.SimpleQueue[GenerationJob | None]()
        self._is_closed = False
        self._close_lock = threading.Lock()
        self._batch_reruns = 0
        self._thread = threading.Thread(target=self._run, name="decoder", daemon=True)
        self._thread.start()

    def submit(self, job: GenerationJob) -> None:
        with self._close_lock:
            if self._is_closed:
                raise Unavailable("the model was unloaded")
            self._arrivals.put(job)

    def statistics(self) -> Statistics:
        queued = len(self._scheduler.waiting) + self._arrivals.qsize()
        prefixes = self._caches.prefixes
        counts = Counter(
            batch_reruns=self._batch_reruns,
            preemptions=self._scheduler.preemptions,
            prefix_cache_evictions=prefixes.evictions,
        )
        return Statistics(queued, counts, prefixes.size)

    def close(self) -> None:
        """Fails all jobs, and blocks until the current step has ended."""
        with self._close_lock:
            self._is_closed = True
            self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._receive():
            try:
                self._fail_overdue()
                for step in self._scheduler.schedule():
                    self._take(step)
            except Exception as error:
                # Nothing says whose fault it was, and no caller may be left waiting.
                self._fail_all(as_request_error(error))
        self._fail_all(Unavailable("the model was unloaded"))

    def _receive(self) -> bool:
        """Waits while there is no work. Returns False once the engine is closed."""
        while not (self._arrivals.empty() and self._scheduler.has_work()):
            timeout = _PAUSED_POLL_SECONDS if self._scheduler.waiting else None
            try:
                job = self._arrivals.get(timeout=timeout)
            except queue.Empty:
                break
            if job is None:
                return False
            self._scheduler.add(job)
        return True

    def _take(self, step: Step) -> None:
        first = step.sequences[0]
        is_prefill = first.status is Status.PREFILLING
        try:
            with _as_run(step.sequences):
                logits = self._prefill(step) if is_prefill else self._decode(step)
        except Exception as error:
            self._recover(step, error)
            return
        margin = self._decoder.layout.tie_margin
        if not is_prefill:
            first.job.pending.batch_rows.append(len(step.tokens))
            self._advance(step.sequences, logits, step.draft, margin)
        elif first.cache_length == first.length:
            job = first.job
            if job.started_at and not job.prefill_seconds:
                job.prefill_seconds = time.monotonic() - job.started_at
            # Without cached entries, no other request has affected these logits.
            margin = margin if first.cached_tokens else 0
            self._advance(self._scheduler.end_prefill(first), logits, [], margin)

    def _prefill(self, step: Step) -> Array:
        """Returns the logits of the last position, with the axes that `_decode` has."""
        (sequence,) = step.sequences
        (tokens,) = step.tokens
        if step.prefix.token_count:
            sequence.cache = sequence.cache or self._decoder.new_cache(sequence.length)
            sequence.cache.extend(*step.prefix)
            sequence.count_cached(step.prefix.token_count)
        sequence.cache, logits = self._decoder.read(
            sequence.spec.prompt, sequence.cache, tokens, step.logits_to_keep
        )
        self._caches.store_prefix(sequence)
        if sequence.prompt_scores is not None:
            if len(logits) != len(tokens):
                raise InvalidRequest("the model's graph gives no logits for a prompt")
            sequence.score_prompt(logits)
        return logits[None, -1:]

    def _decode(self, step: Step) -> Array:
        """Returns logits whose axes are the cache's rows, positions and vocabulary."""
        cache = self._caches.gather(step.sequences)
        rows = [row for sequence in step.sequences for row in sequence.rows]
        tokens = [tokens for _, tokens in sorted(zip(rows, step.tokens, strict=True))]
        return self._decoder.extend(cache, np.array(tokens), step.logits_to_keep)

    def _recover(self, step: Step, error: Exception) -> None:
        """After a batch has failed, each of its sequences is run alone."""
        if len(step.sequences) == 1:
            step.sequences[0].drop_cache()
            self._fail(step.sequences[0].job, as_request_error(error))
            return
        self._batch_reruns += 1
        for sequence in step.sequences:
            self._caches.isolated.add(sequence)
            self._scheduler.prefill_again(sequence)

    def _advance(
        self, batch: Batch, logits: Array, draft: list[int], margin: float
    ) -> None:
        for sequence in batch:
            try:
                with panics_as_errors():
                    self._advance_one(sequence, logits[sequence.rows], draft, margin)
            except Exception as error:
                sequence.drop_cache()
                self._fail(sequence.job, as_request_error(error))
        messages: list[_Message] = []
        for job in dict.fromkeys(sequence.job for sequence in batch):
            if update := job.take_update():
                messages.append((job, update))
        self._send(messages)

    def _advance_one(
        self, sequence: Sequence, logits: Array, draft: list[int], margin: float
    ) -> None:
        if sequence.status is Status.PREFILLING:
            sequence.finish_prefill()
        if sequence.status is Status.FINISHED:
            return
        if not sequence.advance(logits, draft, margin):
            # The rounding in a batch could decide this token. A prefill gives the same
            # logits whatever else is running, so that decides instead.
            self._scheduler.prefill_again(sequence, use_prefixes=False)
        elif draft and sequence.cache and sequence.cache_length >= sequence.length:
            # The cache has read guesses that were wrong.
            sequence.cache.truncate([sequence.length - 1])

    def _fail_overdue(self) -> None:
        now = time.monotonic()
        for job in self._scheduler.waiting:
            if job.started_at is None and job.deadline < now:
                self._fail(job, TimedOut.in_queue())

    def _fail(self, job: GenerationJob, error: RequestError) -> None:
        if not job.is_over:
            job.is_over = True
            self._send([(job, error)])

    def _fail_all(self, error: RequestError) -> None:
        running = (sequence.job for sequence in self._scheduler.running)
        for job in [*self._scheduler.waiting, *running]:
            self._fail(job, error.rebuilt(error.message))
        self._scheduler.release_ended()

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
