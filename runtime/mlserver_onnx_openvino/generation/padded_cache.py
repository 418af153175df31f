"""The KV cache of a graph that takes its cache as inputs, and gives new entries."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.tensors import Array, Tensors
from .cache import Block, Cache, DenseCache
from .layout import CacheLayout

_ALL = slice(None)


class PaddedCache(DenseCache):
    """A cache whose rows are padded: on the left in `past`, and on the right in
    `source`.

    Each tensor of `past` is a window on a longer block of memory. Moving the window
    forward by one token drops a column of padding at the left and frees one at the
    right, in every row and head at once. So while there is padding to drop, a step
    writes only its own entries, and the graph sees the same shapes again.
    """

    def __init__(
        self, layout: CacheLayout, tensors: Tensors, length: int, source_length: int
    ) -> None:
        """This makes the cache of one sequence, from tensors without any padding."""
        self._layout = layout
        self.past = {tensor.name: tensors[tensor.name] for tensor in layout.past}
        self.source = {tensor.name: tensors[tensor.name] for tensor in layout.source}
        self.lengths = [length]
        self.source_lengths = [source_length]
        self.width = length
        # For each tensor, this is the memory from the start of its window onwards.
        self._blocks: dict[str, Array] = {}

    @classmethod
    def empty(cls, layout: CacheLayout) -> "PaddedCache":
        tensors = {t.name: np.zeros(t.shape_for(1, 0), t.dtype) for t in layout.past}
        return cls(layout, tensors, 0, 0)

    def reserve(self, count: int) -> None:
        layout = self._layout
        longest = max(self.lengths)
        if count == 1 and layout.takes_padding and longest == self.width:
            self._resize(layout.width_for(longest))

    def append(self, outputs: Tensors, count: int) -> None:
        if (needed := max(self.lengths) + count) > self.width:
            self._resize(needed)
        for tensor in self._layout.past:
            name = tensor.name
            axis = tensor.length_axis
            old = self.past[name]
            new = outputs[name]
            shift = count * math.prod(old.shape[axis + 1 :])
            block = self._blocks[name][shift:]
            window = block[: old.size].reshape(old.shape)
            self._blocks[name] = block
            self.past[name] = window
            end = new.shape[axis]
            new_entries = new[tensor.index(_ALL, end - count, end)]
            window[tensor.index(_ALL, self.width - count, self.width)] = new_entries
        self.lengths = [length + count for length in self.lengths]

    def truncate(self, lengths: list[int]) -> None:
        rows = [(self, row) for row in range(len(lengths))]
        self._copy_past(rows, self._layout.width_for(max(lengths)), lengths)

    def read(self, row: int, start: int, stop: int) -> Block:
        skipped = self.width - self.lengths[row]
        rows = slice(row, row + 1)
        return [
            self.past[t.name][t.index(rows, skipped + start, skipped + stop)].copy()
            for t in self._layout.past
        ]

    def extend(self, blocks: Sequence[Block], count: int) -> None:
        joined = {
            t.name: np.concatenate(parts, t.length_axis)[t.index(_ALL, 0, count)]
            for t, *parts in zip(self._layout.past, *blocks, strict=True)
        }
        self.append(joined, count)

    def regroup(self, rows: Sequence[tuple[Cache, int]]) -> list[int]:
        rows = [(cache, row) for cache, row in rows if isinstance(cache, PaddedCache)]
        longest = max(cache.lengths[row] for cache, row in rows)
        longest_source = max(cache.source_lengths[row] for cache, row in rows)
        is_reordering = (
            len(rows) == len(self.lengths)
            and longest == max(self.lengths)
            and longest_source == max(self.source_lengths)
        )
        if is_reordering and all(cache is self for cache, _ in rows):
            return self._reorder([row for _, row in rows], self.places_for(rows))
        self._copy_past(rows, self._layout.width_for(longest))
        lengths = [cache.source_lengths[row] for cache, row in rows]
        for tensor in self._layout.source:
            joined = np.zeros(tensor.shape_for(len(rows), max(lengths)), tensor.dtype)
            for new_row, (cache, row) in enumerate(rows):
                joined[
                    tensor.index(slice(new_row, new_row + 1), 0, lengths[new_row])
                ] = cache.source[tensor.name][
                    tensor.index(slice(row, row + 1), 0, lengths[new_row])
                ]
            for cache, _ in rows:
                cache.source.pop(tensor.name, None)
            self.source[tensor.name] = joined
        self.source_lengths = lengths
        return list(range(len(rows)))

    def _reorder(self, rows: list[int], new_rows: list[int]) -> list[int]:
        """Beams do this at nearly every step, so it copies only the rows that move."""
        tensors = self.past | self.source
        for row, new_row in zip(rows, new_rows, strict=True):
            if row == new_row:
                continue
            for tensor in (*self._layout.past, *self._layout.source):
                by_row = np.moveaxis(tensors[tensor.name], tensor.batch_axis, 0)
                by_row[new_row] = by_row[row]
            self.lengths[new_row] = self.lengths[row]
            self.source_lengths[new_row] = self.source_lengths[row]
        return new_rows

    def _resize(self, width: int) -> None:
        self._copy_past([(self, row) for row in range(len(self.lengths))], width)

    def _copy_past(
        self,
        rows: Sequence[tuple["PaddedCache", int]],
        width: int,
        lengths: list[int] | None = None,
    ) -> None:
        """Copies the first `lengths` entries of each row, or by default all of them.

        Each old tensor is freed as soon as it is copied, so memory never doubles.
        """
        lengths = lengths or [cache.lengths[row] for cache, row in rows]
        for tensor in self._layout.past:
            name = tensor.name
            shape = tensor.shape_for(len(rows), width)
            spare = (width - max(lengths)) * math.prod(shape[tensor.length_axis + 1 :])
            block = np.zeros(math.prod(shape) + spare, tensor.dtype)
            window = block[: math.prod(shape)].reshape(shape)
            for new_row, (cache, row) in enumerate(rows):
                length = lengths[new_row]
                start = cache.width - cache.lengths[row]
                window[
                    tensor.index(slice(new_row, new_row + 1), width - length, width)
                ] = cache.past[name][
                    tensor.index(slice(row, row + 1), start, start + length)
                ]
            for cache, _ in rows:
                cache.past.pop(name, None)
                cache._blocks.pop(name, None)  # noqa: SLF001 (of this same class)
            self.past[name] = window
            self._blocks[name] = block
        self.lengths = lengths
        self.width = width
