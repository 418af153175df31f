"""The thread that generates the tokens of all of a model's requests."""

import asyncio
import contextlib
import operator
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator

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
from .cache import Chunk
from .cache_manager import Batch, KVCacheManager
from .decoder import Decoder
from .jobs import GenerationJob, Update
from .scheduler import Limits, Scheduler
from .sequence import Sequence, Status
from .speculation.speculator import Speculator
from .steps import Feed, Step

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
        speculator: Speculator | None,
    ) -> None:
        self._speculator = speculator
        self._decoder = decoder
        self._event_loop = loop
        self._caches = KVCacheManager(
            decoder, weight_bytes, limits.cache_bytes, limits.keeps_prefixes
        )
        self._scheduler = Scheduler(decoder, self._caches, limits, speculator)
        # None asks the thread to end.
        self._arrivals = queue.SimpleQueue[GenerationJob | None]()
        self._is_closed = False
        self._close_lock = threading.Lock()
        self._batch_reruns = 0
        self._drafted_tokens = 0
        self._accepted_tokens = 0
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
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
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
                started = time.perf_counter()
                for step in self._scheduler.schedule():
                    self._take(step, started)
                    started = time.perf_counter()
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

    def _take(self, step: Step, started: float) -> None:
        """Runs a step, whose planning has started at that time."""
        decoding = [feed for feed in step if feed.sequence.status is Status.DECODING]
        prefills = [feed for feed in step if feed.sequence.status is Status.PREFILLING]
        try:
            with _as_run([feed.sequence for feed in step]):
                logits = self._run_decoder(decoding, prefills)
        except Exception as error:
            self._recover([feed.sequence for feed in step], error)
            return
        new_tokens = sum(self._decode(feed, logits[feed.sequence]) for feed in decoding)
        if decoding:
            rows = sum(len(feed.tokens) for feed in decoding)
            decoding[0].sequence.job.pending.batch_rows.append(rows)
        advanced = [feed.sequence for feed in decoding]
        for feed in prefills:
            with self._failing_alone(feed.sequence):
                advanced += self._after_prefill(feed, *logits[feed.sequence])
        self._send_updates(advanced)
        if self._speculator and not prefills:
            seconds = time.perf_counter() - started
            self._speculator.costs.note_decoding(new_tokens, seconds)

    def _run_decoder(
        self, decoding: list[Feed], prefills: list[Feed]
    ) -> dict[Sequence, list[Array]]:
        """Returns the logits of each row, whose axes are positions and vocabulary."""
        if decoding:
            self._caches.gather([feed.sequence for feed in decoding])
        for feed in prefills:
            sequence = feed.sequence
            if sequence.cache is None and self._decoder.has_first_graph:
                prompt = sequence.spec.prompt._replace(tokens=feed.tokens[0])
                sequence.cache, logits = self._decoder.start(
                    prompt, feed.logits_to_keep
                )
                return {sequence: [logits]}
            sequence.cache = sequence.cache or self._decoder.new_cache(sequence.length)
            if feed.prefix.token_count:
                sequence.cache.extend(*feed.prefix)
                sequence.count_cached(feed.prefix.token_count)
        feeds = decoding + prefills
        chunks = [
            Chunk(feed.sequence.cache, row, tokens, feed.logits_to_keep)
            for feed in feeds
            for row, tokens in zip(feed.sequence.rows, feed.tokens, strict=True)
            if feed.sequence.cache
        ]
        started = time.perf_counter()
        results = iter(self._decoder.extend_rows(chunks))
        if self._speculator:
            tokens = sum(len(chunk.tokens) for chunk in chunks)
            self._speculator.costs.note_run(tokens, time.perf_counter() - started)
        return {feed.sequence: [next(results) for _ in feed.tokens] for feed in feeds}

    def _recover(self, batch: Batch, error: Exception) -> None:
        """After a batch has failed, each of its sequences is run alone."""
        if len(batch) == 1:
            batch[0].drop_cache()
            self._fail(batch[0].job, as_request_error(error))
            return
        self._batch_reruns += 1
        for sequence in batch:
            self._caches.isolated.add(sequence)
            self._scheduler.prefill_again(sequence)

    def _decode(self, feed: Feed, logits: list[Array]) -> int:
        """Returns how many tokens the sequence has gained."""
        sequence = feed.sequence
        before = len(sequence.output_ids)
        self._advance(sequence, logits, feed.draft, self._decoder.layout.tie_margin)
        gained = sequence.output_ids[before:]
        if feed.draft and self._speculator:
            sequence.forget_wrong_guesses()
            accepted = sum(map(operator.eq, gained, feed.draft))
            self._drafted_tokens += len(feed.draft)
            self._accepted_tokens += accepted
            self._speculator.note(sequence, accepted)
        return len(gained)

    def _after_prefill(self, feed: Feed, logits: Array) -> Batch:
        """Returns the sequences that have got their next token from this chunk."""
        sequence = feed.sequence
        self._caches.store_prefix(sequence)
        if sequence.prompt_scores is not None:
            if len(logits) != len(feed.tokens[0]):
                raise InvalidRequest("the model's graph gives no logits for a prompt")
            sequence.score_prompt(logits)
        if sequence.cache_length < sequence.length:
            return []
        job = sequence.job
        if job.started_at and not job.prefill_seconds:
            job.prefill_seconds = time.monotonic() - job.started_at
        # Without cached entries, no other request has affected these logits.
        margin = self._decoder.layout.tie_margin if sequence.cached_tokens else 0
        choices = self._scheduler.prefills.finish(sequence)
        for choice in choices:
            self._advance(choice, [logits[-1:]], [], margin)
        return choices

    def _advance(
        self, sequence: Sequence, logits: list[Array], draft: list[int], margin: float
    ) -> None:
        with self._failing_alone(sequence):
            if sequence.status is Status.PREFILLING:
                sequence.finish_prefill()
            if sequence.status is Status.FINISHED:
                return
            if not sequence.advance(logits, draft, margin):
                # The rounding in a batch could decide this token. A prefill gives the
                # same logits whatever else is running, so that decides instead.
                self._scheduler.prefill_again(sequence, use_prefixes=False)

    @contextlib.contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        """An error in the block fails only that sequence's job."""
        try:
            with panics_as_errors():
                yield
        except Exception as error:
            sequence.drop_cache()
            self._fail(sequence.job, as_request_error(error))

    def _send_updates(self, batch: Batch) -> None:
        messages: list[_Message] = []
        for job in dict.fromkeys(sequence.job for sequence in batch):
            if update := job.take_update():
                messages.append((job, update))
        self._send(messages)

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
