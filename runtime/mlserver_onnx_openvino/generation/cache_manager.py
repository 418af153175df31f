"""Owns the KV caches of a model's sequences, and decides which share their steps."""

import math
import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..core.resources import free_memory, memory_limit
from .cache import Block
from .decoder import Decoder
from .prefix_cache import BLOCK_TOKENS, PrefixCache
from .sequence import Sequence, Status

Batch = list[Sequence]

# Even without weights, a step takes about as long as reading this many bytes.
_MIN_STEP_BYTES = 4 << 20
_FREE_MEMORY_DIVISOR = 8


class CachedPrefix(NamedTuple):
    """Blocks of the prefix cache that continue a sequence's own cache."""

    blocks: list[Block]
    token_count: int


NO_PREFIX = CachedPrefix([], 0)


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
        # These were in a batch that failed, and any of them may have been the cause.
        self.isolated = weakref.WeakSet[Sequence]()
        # The current prefill of these takes nothing from the prefix cache.
        self._uncached = weakref.WeakSet[Sequence]()
        self.prefixes = PrefixCache(layout.bytes_per_token * BLOCK_TOKENS)
        self.keeps_prefixes = keeps_prefixes and layout.takes_chunks
        # A step reads all the weights and all of its cache. So joining two batches pays
        # as long as the padding that it adds is clearly smaller than the weights.
        self._max_padding: float = max(weight_bytes // 2, _MIN_STEP_BYTES)
        if layout.is_fused:
            self._max_padding = math.inf

    def allocate(self, sequence: Sequence, use_prefixes: bool = True) -> None:
        """Gets the sequence ready for a prefill. It loses any cache that it has.

        The entries in the prefix cache may have been rounded in another way. Without
        them, the prefill gives the same logits whatever else has run.
        """
        if sequence not in self.sequences:
            self.sequences.append(sequence)
            self.spare_bytes()
        sequence.drop_cache()
        sequence.status = Status.PREFILLING
        sequence.prefill_count += 1
        if sequence.spec.output.needs_prompt_scores:
            sequence.prompt_scores = []
            use_prefixes = False
        if use_prefixes:
            self._uncached.discard(sequence)
        else:
            self._uncached.add(sequence)

    def free(self, sequence: Sequence) -> None:
        """Its entries stay in the prefix cache, for its return or the next turn."""
        self.sequences.remove(sequence)
        self._store(sequence)
        sequence.drop_cache()

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child shares the parent's row, until their next step copies it."""
        child.cache = parent.cache
        child.rows = list(parent.rows)
        child.cached_tokens = parent.cached_tokens
        child.prompt_scores = None

    def spare_bytes(self) -> float:
        """Returns what the sequences leave of the budget, and trims the prefix cache to
        that.
        """
        spare = self._budget - self.used_bytes(self.sequences)
        self.prefixes.trim(spare)
        return spare

    def match_prefix(self, sequence: Sequence) -> CachedPrefix:
        """Call this before each prefill step, so prompts that arrive together share."""
        first_block, remainder = divmod(sequence.cache_length, BLOCK_TOKENS)
        if not self.keeps_prefixes or sequence in self._uncached or remainder:
            return NO_PREFIX
        blocks = self.prefixes.match(sequence.block_keys()[first_block:])
        # One token is always left to run, for its logits.
        unread = sequence.length - sequence.cache_length
        return CachedPrefix(blocks, min(len(blocks) * BLOCK_TOKENS, unread - 1))

    def store_prefix(self, sequence: Sequence) -> None:
        """Call this after each prefill step."""
        if sequence not in self._uncached:
            self._store(sequence)

    def _store(self, sequence: Sequence) -> None:
        cache = sequence.cache
        if cache is None or not self.keeps_prefixes:
            return

        def read(index: int) -> Block:
            start = index * BLOCK_TOKENS
            return cache.read(sequence.rows[0], start, start + BLOCK_TOKENS)

        keys = sequence.block_keys()[: sequence.cache_length // BLOCK_TOKENS]
        room = self.spare_bytes()
        if keys and not self.prefixes.match(keys[-1:]):
            # Other models, and their prefix caches, may need the container's memory.
            unneeded = free_memory() - memory_limit() // _FREE_MEMORY_DIVISOR
            room = min(room, self.prefixes.size + unneeded)
        self.prefixes.store(keys, read, room)

    def bytes_of(self, batch: Batch) -> int:
        """The size of the batch's cache after its next step."""
        layout = self._decoder.layout
        if layout.is_paged:
            return sum(rows_of([s]) * layout.row_bytes(s.length, 0) for s in batch)
        return rows_of(batch) * layout.row_bytes(
            max(sequence.length for sequence in batch),
            max(sequence.source_length for sequence in batch),
        )

    def used_bytes(self, sequences: Iterable[Sequence]) -> int:
        return sum(map(self.bytes_of, _by_cache(sequences)))

    def form_batches(
        self, sequences: Iterable[Sequence], spare_bytes: float
    ) -> list[Batch]:
        """Returns the batches of the next step, with at most `spare_bytes` of new
        padding.
        """
        planned: list[Batch] = []
        for batch in _by_cache(s for s in sequences if s.status is Status.DECODING):
            for other in planned:
                apart = self.bytes_of(batch) + self.bytes_of(other)
                padding = self.bytes_of(other + batch) - apart
                is_cheap = padding <= min(spare_bytes, self._max_padding)
                if is_cheap and self._key(batch) == self._key(other):
                    other += batch
                    spare_bytes -= padding
                    break
            else:
                planned.append(batch)
        return planned

    def gather(self, batch: Batch) -> None:
        """Moves the batch's rows into one cache, which then has no others."""
        rows = [(s.cache, row) for s in batch if s.cache for row in s.rows]
        cache = rows[0][0]
        count = len(cache.lengths)
        if len(rows) != count or set(rows) != {(cache, row) for row in range(count)}:
            cache, new_rows = self._decoder.regroup(rows)
            remaining = iter(new_rows)
            for sequence in batch:
                sequence.cache = cache
                sequence.rows = [next(remaining) for _ in sequence.rows]

    def _key(self, batch: Batch) -> Hashable:
        first = batch[0]
        assert first.cache
        if first in self.isolated:
            return first
        return self._decoder.batch_key(first.cache)


def rows_of(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.spec.sampling.beams for sequence in sequences)


def _by_cache(sequences: Iterable[Sequence]) -> list[Batch]:
    """A sequence that is still in its prefill counts as a batch of its own."""
    batches: dict[object, Batch] = {}
    for sequence in sequences:
        batches.setdefault(sequence.cache or sequence, []).append(sequence)
    return list(batches.values())
