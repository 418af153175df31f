"""Owns the KV caches of a model's sequences, and decides which share their steps."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator

from .cache import Cache
from .decoder import Decoder, Prefill
from .jobs import Sequence

Batch = list[Sequence]

# Even without weights, a step takes about as long as reading this much does.
_LEAST_STEP_BYTES = 4 << 20


class KVCacheManager:
    """Gives each running sequence a row in a cache, on the scheduler's thread.

    Caches grow as tokens are made, and nothing is reserved in advance.
    """

    def __init__(self, decoder: Decoder, weight_bytes: int) -> None:
        self._decoder = decoder
        # The sequences that have been allocated, oldest first.
        self.sequences: list[Sequence] = []
        # A step reads all the weights and all of its cache. So two batches are worth
        # joining while that adds clearly less padding than there are weights.
        self._most_padding = max(weight_bytes // 2, _LEAST_STEP_BYTES)

    def allocate(self, sequence: Sequence) -> None:
        """Starts its prefill. A sequence that has a cache already loses that."""
        if sequence not in self.sequences:
            self.sequences.append(sequence)
        sequence.cache, sequence.row = None, 0
        sequence.prefill = self._prefill(sequence)

    def free(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        sequence.cache = sequence.prefill = None

    def fork(self, parent: Sequence, length: int) -> Cache:
        """A new cache with the first `length` entries of a sequence."""
        assert parent.cache
        return parent.cache.fork(parent.row, length)

    def match_prefix(self, sequence: Sequence) -> tuple[Sequence, int]:
        """The prompt of the same request that shares most tokens with it, and how many.

        Only whole chunks count, as their entries are exactly those that a prefill
        would make. One token is always left to run, for its logits.
        """
        chunk, tokens = self._decoder.chunk_tokens, sequence.spec.prompt.tokens[:-1]
        best = sequence, 0
        for other in self.sequences if self._decoder.layout.takes_chunks else ():
            if other.cache and other.job is sequence.job:
                same = map(operator.eq, tokens, other.spec.prompt.tokens)
                length = sum(itertools.takewhile(bool, same)) // chunk * chunk
                best = max(best, (other, length), key=operator.itemgetter(1))
        return best

    def _prefill(self, sequence: Sequence) -> Iterator[Prefill]:
        parent, length = self.match_prefix(sequence)
        start = self.fork(parent, length) if length else None
        yield from self._decoder.prefill(
            sequence.spec.prompt, sequence.output_ids, start
        )

    def bytes_of(self, batch: Batch) -> int:
        """The size of the batch's cache after its next step."""
        return len(batch) * self._decoder.layout.row_bytes(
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
        """A cache with the batch's rows and no others. It sorts the batch to match."""
        batch.sort(key=lambda sequence: sequence.row)
        rows = [(s.cache, s.row) for s in batch if s.cache]
        cache = rows[0][0]
        if rows != [(cache, row) for row in range(len(cache.lengths))]:
            cache = self._decoder.regroup(rows)
            for row, sequence in enumerate(batch):
                sequence.cache, sequence.row = cache, row
        return cache

    def _key(self, batch: Batch) -> Hashable:
        first = batch[0]
        assert first.cache
        return first if first.runs_alone else self._decoder.batch_key(first.cache)


def _by_cache(sequences: Iterable[Sequence]) -> list[Batch]:
    """A sequence that is still in its prefill counts as a batch of its own."""
    batches: dict[object, Batch] = {}
    for sequence in sequences:
        batches.setdefault(sequence.cache or sequence, []).append(sequence)
    return list(batches.values())
