"""Owns the KV caches of a model's sequences, and decides which share their steps."""

import math
from collections.abc import Hashable, Iterable, Iterator

from ..core.resources import free_memory, memory_limit
from .cache import Block, Cache
from .decoder import Decoder, Prefill
from .prefix_cache import BLOCK_TOKENS, PrefixCache
from .sequence import Sequence

Batch = list[Sequence]

# Even without weights, a step takes about as long as reading this much does.
_LEAST_STEP_BYTES = 4 << 20
_SHARE_KEPT_FREE = 8


class KVCacheManager:
    """Gives each running sequence a row in a cache, on the scheduler's thread.

    Caches grow as tokens are made, and nothing is reserved in advance.
    """

    def __init__(
        self, decoder: Decoder, weight_bytes: int, budget: float, keeps_prefixes: bool
    ) -> None:
        self._decoder = decoder
        self._budget = budget
        layout = decoder.layout
        # The sequences that have been allocated, oldest first.
        self.sequences: list[Sequence] = []
        self.prefixes = PrefixCache(layout.bytes_a_token * BLOCK_TOKENS)
        self._keeps_prefixes = keeps_prefixes and layout.takes_chunks
        # A step reads all the weights and all of its cache. So two batches are worth
        # joining while that adds clearly less padding than there are weights.
        self._most_padding: float = max(weight_bytes // 2, _LEAST_STEP_BYTES)
        if layout.is_in_place:
            self._most_padding = math.inf

    def allocate(self, sequence: Sequence, is_exact: bool = False) -> None:
        """Starts its prefill. A sequence that has a cache already loses that.

        An exact prefill takes nothing from the prefix cache, whose entries may have
        been rounded in another way.
        """
        if sequence not in self.sequences:
            self.sequences.append(sequence)
            self.spare_bytes()
        sequence.restart()
        decoder = self._decoder
        spec = sequence.spec
        sequence.is_exact = True
        if sequence.needs_all_logits:
            runs = decoder.prefill(spec.prompt, gives_all_logits=True)
            sequence.prefill = sequence.scoring(runs)
        elif self._keeps_prefixes and not is_exact:
            sequence.prefill = self._prefill_from_prefixes(sequence)
        else:
            sequence.prefill = decoder.prefill(spec.prompt, sequence.output_ids)

    def free(self, sequence: Sequence) -> None:
        """Its entries stay in the prefix cache, for its return or a next turn."""
        self.sequences.remove(sequence)
        if sequence.cache and self._keeps_prefixes:
            self._store(sequence, sequence.cache)
        sequence.restart()

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child shares the parent's row, until their next step copies it."""
        child.cache = parent.cache
        child.rows = list(parent.rows)
        child.prefill = None
        child.is_exact = parent.is_exact

    def spare_bytes(self) -> float:
        """What the sequences leave of the budget. The prefix cache is cut to that."""
        spare = self._budget - self.used_bytes(self.sequences)
        self.prefixes.trim(spare)
        return spare

    def _prefill_from_prefixes(self, sequence: Sequence) -> Iterator[Prefill]:
        """Looks again before each run, so that prompts that arrive together share."""
        decoder = self._decoder
        cache = self._decoder.new_cache(sequence.length)
        runs = decoder.prefill(sequence.spec.prompt, sequence.output_ids, cache)
        while True:
            self._restore(sequence, cache)
            progress = next(runs)
            self._store(sequence, cache)
            yield progress

    def _restore(self, sequence: Sequence, cache: Cache) -> None:
        known = cache.lengths[0]
        first, rest = divmod(known, BLOCK_TOKENS)
        blocks = self.prefixes.match(sequence.block_keys()[first:])
        # One token is always left to run, for its logits.
        count = min(len(blocks) * BLOCK_TOKENS, sequence.length - 1 - known)
        if count > 0 and not rest:
            cache.extend(blocks, count)
            sequence.note_cached(count)

    def _store(self, sequence: Sequence, cache: Cache) -> None:
        def read(index: int) -> Block:
            start = index * BLOCK_TOKENS
            return cache.read(sequence.rows[0], start, start + BLOCK_TOKENS)

        keys = sequence.block_keys()[: cache.lengths[sequence.rows[0]] // BLOCK_TOKENS]
        room = self.spare_bytes()
        if keys and not self.prefixes.match(keys[-1:]):
            # Other models, and their prefix caches, may need the container's memory.
            unneeded = free_memory() - memory_limit() // _SHARE_KEPT_FREE
            room = min(room, self.prefixes.size + unneeded)
        self.prefixes.store(keys, read, room)

    def bytes_of(self, batch: Batch) -> int:
        """The size of the batch's cache after its next step."""
        return rows_of(batch) * self._decoder.layout.row_bytes(
            max(sequence.length for sequence in batch),
            max(sequence.source_length for sequence in batch),
        )

    def used_bytes(self, sequences: Iterable[Sequence]) -> int:
        return sum(map(self.bytes_of, _by_cache(sequences)))

    def plan(self, sequences: Iterable[Sequence], spare_bytes: float) -> list[Batch]:
        """The batches of the next step, with at most `spare_bytes` of new padding."""
        planned: list[Batch] = []
        for batch in _by_cache(s for s in sequences if s.cache):
            for other in planned:
                apart = self.bytes_of(batch) + self.bytes_of(other)
                padding = self.bytes_of(other + batch) - apart
                is_cheap = padding <= min(spare_bytes, self._most_padding)
                if is_cheap and self._key(batch) == self._key(other):
                    other += batch
                    spare_bytes -= padding
                    break
            else:
                planned.append(batch)
        return planned

    def gather(self, batch: Batch) -> Cache:
        """A cache with the batch's rows and no others."""
        rows = [(s.cache, row) for s in batch if s.cache for row in s.rows]
        cache = rows[0][0]
        count = len(cache.lengths)
        if len(rows) != count or set(rows) != {(cache, row) for row in range(count)}:
            cache, places = self._decoder.regroup(rows)
            left = iter(places)
            for sequence in batch:
                sequence.cache = cache
                sequence.rows = [next(left) for _ in sequence.rows]
        return cache

    def _key(self, batch: Batch) -> Hashable:
        first = batch[0]
        assert first.cache
        return first if first.runs_alone else self._decoder.batch_key(first.cache)


def rows_of(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.spec.sampling.beams for sequence in sequences)


def _by_cache(sequences: Iterable[Sequence]) -> list[Batch]:
    """A sequence that is still in its prefill counts as a batch of its own."""
    batches: dict[object, Batch] = {}
    for sequence in sequences:
        batches.setdefault(sequence.cache or sequence, []).append(sequence)
    return list(batches.values())
