"""Decides which chunks of which prompts the next run reads."""

import weakref

from .cache_manager import Batch, KVCacheManager
from .decoder import Decoder
from .jobs import GenerationJob
from .prefix_cache import BLOCK_TOKENS
from .sequence import Sequence
from .steps import Feed


class PrefillQueue:
    """The sequences that have a slot, and whose caches are still to be filled."""

    def __init__(self, decoder: Decoder, caches: KVCacheManager) -> None:
        self._decoder = decoder
        self._caches = caches
        self._sequences: list[Sequence] = []
        self._last_served = weakref.WeakSet[GenerationJob]()

    def __bool__(self) -> bool:
        return bool(self._sequences)

    def add(self, sequence: Sequence) -> None:
        if sequence not in self._sequences:
            self._sequences.append(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)

    def next_feeds(self, budget: int) -> list[Feed]:
        """With a paged cache, several prompts share up to `budget` tokens.

        Otherwise one gets a whole chunk, so that its rounding never depends on others.
        """
        # Jobs take turns, so that long or many prompts do not hold up a short one.
        self._sequences.sort(key=lambda sequence: sequence.job in self._last_served)
        feeds: list[Feed] = []
        for sequence in self._sequences:
            if feeds and (budget < BLOCK_TOKENS or not self._decoder.layout.is_paged):
                break
            if not any(self._waits_for(feed, sequence) for feed in feeds):
                feeds.append(self._feed_for(sequence, budget))
                budget -= len(feeds[-1].tokens[0])
        self._last_served = weakref.WeakSet(feed.sequence.job for feed in feeds)
        return feeds

    def finish(self, sequence: Sequence) -> Batch:
        """Returns the sequence, and the other choices that start from its prompt."""
        self._sequences.remove(sequence)
        if sequence.output_ids or not self._decoder.layout.takes_batches:
            return [sequence]
        siblings = [
            other
            for other in self._sequences
            if other.spec.prompt is sequence.spec.prompt
            and not (other.output_ids or other in self._caches.isolated)
        ]
        for sibling in siblings:
            self._sequences.remove(sibling)
            self._caches.fork(sequence, sibling)
        return [sequence, *siblings]

    def _waits_for(self, feed: Feed, sequence: Sequence) -> bool:
        """Whether the sequence has to be prefilled in a later run than `feed`."""
        other = feed.sequence
        if not self._caches.isolated.isdisjoint([sequence, other]):
            return True
        if other.spec.prompt is sequence.spec.prompt:
            return True
        if not self._caches.keeps_prefixes:
            return False
        # It will find the feed's first block in the prefix cache.
        block = (other.cache_length + feed.prefix.token_count) // BLOCK_TOKENS
        key = other.block_keys()[block : block + 1]
        return bool(key) and key == sequence.block_keys()[block : block + 1]

    def _feed_for(self, sequence: Sequence, budget: int) -> Feed:
        prefix = self._caches.match_prefix(sequence)
        start = sequence.cache_length + prefix.token_count
        scores_prompt = sequence.prompt_scores is not None
        count = self._decoder.prefill_size(
            sequence.spec.prompt, start, sequence.length, scores_prompt
        )
        if count > budget and self._decoder.layout.is_paged:
            # Only a cache that ends with a whole block can go on from the prefix cache.
            count = budget - budget % BLOCK_TOKENS or budget
        tokens = sequence.tokens[start : start + count]
        return Feed(sequence, [tokens], count if scores_prompt else 1, prefix=prefix)
