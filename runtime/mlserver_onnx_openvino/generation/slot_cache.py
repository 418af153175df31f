"""The KV cache of a fused decoder, which the graph writes in place."""

from collections.abc import Sequence

from ..core.tensors import Array, Tensors
from .cache import Block, Cache, DenseCache
from .layout import CacheLayout
from .mapped_memory import mapped_zeros, release


class SlotCache(DenseCache):
    """One block of memory, with a slot for each sequence and spare room on its right.

    Attention reads only as far as each row's length. So a sequence joins or leaves a
    batch by a copy of one row, and no step copies anything.
    """

    def __init__(self, layout: CacheLayout, tokens: int) -> None:
        self._layout = layout
        self.source = {}
        self.lengths = [0]
        self.source_lengths = [0]
        self._allocate(1, layout.width_for(tokens))

    def reserve(self, count: int) -> None:
        if (needed := max(self.lengths) + count) > self.width:
            rows = [(self, row) for row in range(len(self.lengths))]
            self._move(rows, self._layout.width_for(needed))

    def append(self, outputs: Tensors, count: int) -> None:
        self.lengths = [length + count for length in self.lengths]

    def truncate(self, lengths: list[int]) -> None:
        self.lengths = lengths

    def read(self, row: int, start: int, stop: int) -> Block:
        return [self._slots[:, row, :, start:stop].copy()]

    def extend(self, blocks: Sequence[Block], count: int) -> None:
        self.reserve(count)
        free = self._slots[:, 0, :, self.lengths[0] :][:, :, :count]
        for (entries,) in blocks:
            size = min(entries.shape[2], free.shape[2])
            free[:, :, :size] = entries[:, :, :size]
            free = free[:, :, size:]
        self.lengths[0] += count

    def regroup(self, rows: Sequence[tuple[Cache, int]]) -> list[int]:
        slot_rows = [
            (cache, row) for cache, row in rows if isinstance(cache, SlotCache)
        ]
        width = self._layout.width_for(max(c.lengths[row] for c, row in slot_rows))
        count = len(slot_rows)
        if count > self._slots.shape[1] or not width <= self.width < 2 * width:
            self._move(slot_rows, width)
            return list(range(count))
        new_rows = self.places_for(slot_rows)
        lengths = [0] * count
        for (cache, row), new_row in zip(slot_rows, new_rows, strict=True):
            length = cache.lengths[row]
            lengths[new_row] = length
            if (cache, row) != (self, new_row):
                entries = cache._slots[:, row, :, :length]  # noqa: SLF001 (same class)
                self._slots[:, new_row, :, :length] = entries
        if count < len(self.lengths):
            for tensor in self._slots:
                release(self._slots, tensor[count:])
        self._expose_rows(lengths)
        return new_rows

    def _move(self, rows: Sequence[tuple["SlotCache", int]], width: int) -> None:
        """Copies the rows to new memory.

        Old memory is freed on the way, so it never doubles.
        """
        lengths = [cache.lengths[row] for cache, row in rows]
        sources = [cache._slots[:, row] for cache, row in rows]  # noqa: SLF001
        old = self._slots
        self._allocate(len(rows), width)
        for index, tensor in enumerate(self._slots):
            for new_row, (source, length) in enumerate(
                zip(sources, lengths, strict=True)
            ):
                tensor[new_row, :, :length] = source[index, :, :length]
            release(old, old[index])
        self._expose_rows(lengths)

    def _allocate(self, rows: int, width: int) -> None:
        past = self._layout.past
        shape = (len(past), *past[0].shape_for(rows, width))
        self._slots: Array = mapped_zeros(shape, past[0].dtype)
        self.width = width
        self._expose_rows(self.lengths)

    def _expose_rows(self, lengths: list[int]) -> None:
        names = (tensor.name for tensor in self._layout.past)
        self.past = dict(zip(names, self._slots[:, : len(lengths)], strict=True))
        self.lengths = lengths
        self.source_lengths = [0] * len(lengths)
