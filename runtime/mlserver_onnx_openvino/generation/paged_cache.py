"""The KV cache of a decoder with our attention, which reads pages wherever they lie."""

import heapq
from collections.abc import Sequence

import numpy as np

from ..core.errors import OutOfMemory
from ..core.resources import memory_limit
from ..core.tensors import Array, Tensors
from ..native.pages import PAGE_TOKENS
from .cache import Block, Cache, Chunk
from .layout import (
    LOGIT_INDICES,
    PAGE_TABLE,
    PAGES,
    TOKEN_POSITIONS,
    TOKEN_SEQUENCES,
    CacheLayout,
)
from .mapped_memory import mapped_zeros, release

# Free pages up to this size are kept for reuse. The others go back to the system.
_SPARE_BYTES = 64 << 20


class PagePool:
    """The pages of all of a decoder's sequences, in one array. For one thread.

    The array has addresses for as many pages as the machine could hold, so no page ever
    moves.
    """

    def __init__(self, layout: CacheLayout) -> None:
        _, heads, _, head_bytes = layout.past[0].shape
        self._page_bytes = PAGE_TOKENS * layout.bytes_per_token
        count = memory_limit() // self._page_bytes
        shape = (count, heads, PAGE_TOKENS * head_bytes)
        self._pages = mapped_zeros(shape, np.dtype(np.uint8))
        # No page from this one on has ever been taken.
        self._end = 0
        self._spare: list[int] = []
        self._released: list[int] = []

    @property
    def tensor(self) -> Array:
        return self._pages[: self._end]

    def take(self, original: "Page | None" = None) -> "Page":
        """Returns a free page, which may be a copy of another."""
        if self._spare:
            index = self._spare.pop()
        elif self._released:
            index = heapq.heappop(self._released)
        elif self._end < len(self._pages):
            index = self._end
            self._end += 1
        else:
            raise OutOfMemory("the KV caches have outgrown the memory")
        if original:
            self._pages[index] = self._pages[original.index]
        return Page(self, index)

    def put_back(self, index: int) -> None:
        if len(self._spare) * self._page_bytes < _SPARE_BYTES:
            self._spare.append(index)
            return
        release(self._pages, self._pages[index])
        heapq.heappush(self._released, index)


class Page:
    """The entries of 16 tokens. It returns to its pool once nothing refers to it."""

    def __init__(self, pool: PagePool, index: int) -> None:
        self._pool = pool
        self.index = index

    def __del__(self) -> None:
        self._pool.put_back(self.index)


class PagedCache(Cache):
    """Each row is a list of pages.

    A full page never changes, so rows and the prefix cache share it without a copy.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._rows: list[list[Page]] = [[]]
        self.lengths = [0]
        self.source_lengths = [0]

    def pages_for(self, row: int, count: int) -> list[int]:
        """Makes room for `count` more tokens in a row, and returns its pages."""
        pages = self._rows[row]
        while len(pages) * PAGE_TOKENS < self.lengths[row] + count:
            pages.append(self._pool.take())
        return [page.index for page in pages]

    def truncate(self, lengths: list[int]) -> None:
        self.lengths = lengths

    def read(self, row: int, start: int, stop: int) -> Block:
        """Both bounds must lie between pages."""
        return self._rows[row][start // PAGE_TOKENS : stop // PAGE_TOKENS]

    def extend(self, blocks: Sequence[Block], count: int) -> None:
        """The row must end with a full page."""
        own = self._rows[0][: self.lengths[0] // PAGE_TOKENS]
        added = [page for block in blocks for page in block]
        self.lengths[0] += count
        self._rows[0] = self._branch(own + added, self.lengths[0])

    def regroup(self, rows: Sequence[tuple[Cache, int]]) -> list[int]:
        regrouped = []
        seen = set[tuple[Cache, int]]()
        for cache, row in rows:
            assert isinstance(cache, PagedCache)
            pages = cache._rows[row]  # noqa: SLF001 (of this same class)
            if (cache, row) in seen:
                pages = self._branch(pages, cache.lengths[row])
            seen.add((cache, row))
            regrouped.append(pages)
        self.lengths = [cache.lengths[row] for cache, row in rows]
        self.source_lengths = [0] * len(rows)
        self._rows = regrouped
        return list(range(len(rows)))

    def _branch(self, pages: list[Page], length: int) -> list[Page]:
        """Returns a row with the first entries of `pages`, that may go on by itself."""
        full, remainder = divmod(length, PAGE_TOKENS)
        if remainder:
            return [*pages[:full], self._pool.take(pages[full])]
        return pages[:full]


def paged_inputs(pool: PagePool, chunks: Sequence[Chunk]) -> Tensors:
    """Returns the graph's inputs, in which the chunks' tokens form a single row."""
    tokens: list[int] = []
    sequences: list[int] = []
    positions: list[int] = []
    logit_indices: list[int] = []
    tables = []
    for number, (cache, row, new_tokens, logits_to_keep) in enumerate(chunks):
        assert isinstance(cache, PagedCache)
        count = len(new_tokens)
        tables.append(cache.pages_for(row, count))
        tokens += new_tokens
        sequences += [number] * count
        positions += range(cache.lengths[row], cache.lengths[row] + count)
        logit_indices += range(len(tokens) - logits_to_keep, len(tokens))
    page_table = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for table_row, pages in zip(page_table, tables, strict=True):
        table_row[: len(pages)] = pages
    return {
        "input_ids": np.array([tokens]),
        "position_ids": np.array([positions]),
        PAGES: pool.tensor,
        PAGE_TABLE: page_table,
        TOKEN_SEQUENCES: np.array(sequences, np.int32),
        TOKEN_POSITIONS: np.array(positions, np.int32),
        LOGIT_INDICES: np.array(logit_indices),
    }
