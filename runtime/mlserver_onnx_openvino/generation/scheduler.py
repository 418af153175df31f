"""Decides which sequences the next step runs. It runs nothing itself."""

import time
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass

from .cache_manager import Batch, KVCacheManager, rows_of
from .decoder import Decoder
from .jobs import GenerationJob
from .prefill_queue import PrefillQueue
from .sequence import Sequence, Status
from .speculation.speculator import Speculator
from .steps import Feed, Step


@dataclass(frozen=True)
class Limits:
    # The number of slots. Each beam of a search takes one.
    sequences: int
    # For all caches together. Each sequence that is submitted must fit by itself.
    cache_bytes: float
    # Between two rounds of decoding, prefills stop once they have read this many
    # tokens.
    prefill_tokens: int
    keeps_prefixes: bool = True


class Scheduler:
    """Shares the slots and the cache memory among jobs, on the engine's thread.

    A job that has more than its share of the slots gives some up for another. Caches
    are not reserved in advance, so sequences are also preempted when the caches outgrow
    their budget, or when a stream's caller stops reading. A preempted sequence is
    prefilled again, from the prefix cache if its entries are still there.
    """

    def __init__(
        self,
        decoder: Decoder,
        caches: KVCacheManager,
        limits: Limits,
        speculator: Speculator | None,
    ) -> None:
        self._speculator = speculator
        self._decoder = decoder
        self._caches = caches
        self._limits = limits
        # The sequences of each job that have no slot. The jobs take turns.
        self.waiting = OrderedDict[GenerationJob, deque[Sequence]]()
        # The sequences that have a slot.
        self.running = caches.sequences
        self.prefills = PrefillQueue(decoder, caches)
        # These were admitted ahead of an older sequence that did not fit.
        self._overtakers = set[Sequence]()
        # This is set from a preemption for memory until an older sequence ends.
        # Preempted sequences wait meanwhile, so that no prefill is wasted.
        self._is_full = False
        self._prefill_budget = limits.prefill_tokens
        self.preemptions = 0

    def add(self, job: GenerationJob) -> None:
        indices = range(len(job.specs))
        self.waiting[job] = deque(Sequence(job, index) for index in indices)

    def has_work(self) -> bool:
        return bool(self.running) or any(not job.is_paused for job in self.waiting)

    def schedule(self) -> list[Step]:
        """Returns the next steps, which must all be run before the next call."""
        self.release_ended()
        self._admit()
        if self._decoder.layout.is_paged:
            return self._mixed_steps()
        if self.prefills and self._prefill_budget > 0:
            (feed,) = self.prefills.next_feeds(self._prefill_budget)
            self._prefill_budget -= len(feed.tokens[0])
            if not feed.sequence.cache_length:
                self._prefill_budget -= feed.sequence.source_length
            return [[feed]]
        self._prefill_budget = self._limits.prefill_tokens
        return self._decoding_steps()

    def prefill_again(self, sequence: Sequence, use_prefixes: bool = True) -> None:
        """Rebuilds the cache of a running sequence."""
        self._caches.allocate(sequence, use_prefixes)
        self.prefills.add(sequence)

    def release_ended(self) -> None:
        """Frees the slots of the sequences that have ended, or whose callers lag."""
        for job in list(self.waiting):
            if job.is_over:
                del self.waiting[job]
            elif job.is_paused and job.updates.empty():
                job.is_paused = False
        for sequence in self.running[::-1]:
            job = sequence.job
            if sequence.status is Status.FINISHED or job.is_over:
                if sequence not in self._overtakers:
                    self._is_full = False
                self._release(sequence)
            elif job.is_paused or job.is_far_ahead:
                self._requeue(sequence)
                job.is_paused = True
                self._is_full = False

    def _mixed_steps(self) -> list[Step]:
        """Prompts share a run with each other and with the sequences that decode.

        So the weights are read once for all of them.
        """
        steps = self._decoding_steps()
        budget = self._decoder.chunk_tokens
        if steps:
            budget = min(budget, self._limits.prefill_tokens)
        prefills = self.prefills.next_feeds(budget)
        for step in steps:
            if self._caches.isolated.isdisjoint(f.sequence for f in step + prefills):
                step += prefills
                return steps
        return [*steps, prefills] if prefills else steps

    def _decoding_steps(self) -> list[Step]:
        spare_bytes = self._caches.spare_bytes()
        while spare_bytes < 0 and len(self.running) > 1:
            self._preempt(self._preemption_victim())
            self._is_full = True
            spare_bytes = self._caches.spare_bytes()
        batches = self._caches.form_batches(self.running, spare_bytes)
        return [self._decoding_step(batch) for batch in batches]

    def _decoding_step(self, batch: Batch) -> Step:
        drafts: list[list[int]] = [[] for _ in batch]
        if self._speculator:
            drafts = self._speculator.propose(batch)
        step = []
        for sequence, draft in zip(batch, drafts, strict=True):
            tokens = [[token, *draft] for token in sequence.next_ids]
            step.append(Feed(sequence, tokens, 1 + len(draft), draft))
        return step

    def _admit(self) -> None:
        """The job with the fewest slots goes first, and then the longest waiting.

        If that job does not fit, later ones that do may overtake it. They give their
        slots back as soon as it would fit without them, so it waits no longer.
        """
        if self._overtakers.issuperset(self.running):
            self._is_full = False
        while ready := [job for job in self.waiting if not job.is_paused]:
            slots = self._slots_by_job()
            job = min(ready, key=slots.__getitem__)
            if not self._make_room(job, slots):
                self._admit_overtakers(job, ready)
                return
            self._start_next(job)

    def _make_room(self, job: GenerationJob, slots: Counter[GenerationJob]) -> bool:
        """Returns whether the job's next sequence fits, perhaps after preemptions."""
        sequence = self.waiting[job][0]
        if not (self._is_full and sequence.status is Status.PREEMPTED):
            overtakers = [
                other
                for other in self.running
                if other in self._overtakers and other.job.received_at > job.received_at
            ]
            others = [other for other in self.running if other not in overtakers]
            if self._fits([*others, sequence]):
                while not self._fits([*self.running, sequence]):
                    self._preempt(overtakers.pop())
                return True
        while self.running:
            victim = self._preemption_victim()
            if slots[victim.job] < slots[job] + 2:
                return False
            self._preempt(victim)
            slots[victim.job] -= 1
            if self._fits([*self.running, sequence]):
                return True
        return True

    def _admit_overtakers(
        self, blocked: GenerationJob, ready: list[GenerationJob]
    ) -> None:
        """Each job that came after the blocked one may start one more sequence."""
        spare_rows = self._limits.sequences - rows_of(self.running)
        if spare_rows <= 0:
            return
        spare_bytes = self._limits.cache_bytes - self._caches.used_bytes(self.running)
        for job in ready:
            sequence = self.waiting[job][0]
            is_later = job.received_at > blocked.received_at
            if not is_later or sequence.status is Status.PREEMPTED:
                continue
            rows = rows_of([sequence])
            size = self._caches.bytes_of([sequence])
            if rows <= spare_rows and size <= spare_bytes:
                self._start_next(job)
                self._overtakers.add(sequence)
                spare_rows -= rows
                spare_bytes -= size

    def _start_next(self, job: GenerationJob) -> None:
        job.started_at = job.started_at or time.monotonic()
        sequence = self.waiting[job].popleft()
        self._caches.allocate(sequence)
        self.prefills.add(sequence)
        if self.waiting[job]:
            self.waiting.move_to_end(job)
        else:
            del self.waiting[job]

    def _fits(self, sequences: list[Sequence]) -> bool:
        return (
            rows_of(sequences) <= self._limits.sequences
            and self._caches.used_bytes(sequences) <= self._limits.cache_bytes
        )

    def _slots_by_job(self) -> Counter[GenerationJob]:
        return Counter(sequence.job for sequence in self.running)

    def _preemption_victim(self) -> Sequence:
        """The newest sequence of the jobs that have the most slots."""
        slots = self._slots_by_job()
        return max(reversed(self.running), key=lambda sequence: slots[sequence.job])

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.status = Status.PREEMPTED
        self.waiting.setdefault(sequence.job, deque()).appendleft(sequence)
        self.waiting.move_to_end(sequence.job, last=False)

    def _release(self, sequence: Sequence) -> None:
        self._caches.free(sequence)
        self._overtakers.discard(sequence)
        self.prefills.discard(sequence)
