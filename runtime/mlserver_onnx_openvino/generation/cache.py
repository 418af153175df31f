"""The KV cache of the sequences that share their steps."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.tensors import Array, Tensors
from .layout import CacheLayout

_ALL = slice(None)


class Cache:
    """The step graph's cache inputs, with a row for each sequence. For one thread.

    The rows of `past` are padded on the left, and those of `source` on the right.

    Each tensor of `past` is a window on a longer block of memory. Moving the window on
    by one token drops a column of padding at the left and frees one at the right, in
    every row and head at once. So while there is padding to drop, a step writes only
    its own entries, and the graph sees the same shapes again.
    """

    def __init__(
        self, layout: CacheLayout, tensors: Tensors, length: int, source_length: int
    ) -> None:
        """This makes the cache of one sequence, from tensors without any padding."""
        self._layout = layout
        self.past = {tensor.name: tensors[tensor.name] for tensor in layout.past}
        self.source = {tensor.name: tensors[tensor.name] for tensor in layout.source}
        self.lengths, self.source_lengths = [length], [source_length]
        self.width = length
        # The memory from the start of each window on.
        self._blocks: dict[str, Array] = {}

    @classmethod
    def empty(cls, layout: CacheLayout) -> "Cache":
        tensors = {t.name: np.zeros(t.shape_for(1, 0), t.dtype) for t in layout.past}
        return cls(layout, tensors, 0, 0)

    @property
    def room(self) -> int:
        """How many tokens can be appended without a copy."""
        return self.width - max(self.lengths)

    def append(self, outputs: Tensors, count: int) -> None:
        """Add the last `count` entries of each of a run's outputs."""
        if self.room < count:
            self.resize(max(self.lengths) + count)
        for tensor in self._layout.past:
            name, axis = tensor.name, tensor.length_axis
            old, new = self.past[name], outputs[name]
            shift = count * math.prod(old.shape[axis + 1 :])
            block = self._blocks[name] = self._blocks[name][shift:]
            window = self.past[name] = block[: old.size].reshape(old.shape)
            given = new.shape[axis]
            window[tensor.index(_ALL, self.width - count, self.width)] = new[
                tensor.index(_ALL, given - count, given)
            ]
        self.lengths = [length + count for length in self.lengths]

    def fork(self, row: int, length: int) -> "Cache":
        """A copy of the first entries of one row, for a decoder without an encoder."""
        start, rows = self.width - self.lengths[row], slice(row, row + 1)
        tensors = {
            tensor.name: self.past[tensor.name][
                tensor.index(rows, start, start + length)
            ].copy()
            for tensor in self._layout.past
        }
        return Cache(self._layout, tensors, length, 0)

    def resize(self, width: int) -> None:
        self._copy_past([(self, row) for row in range(len(self.lengths))], width)

    def regroup(self, rows: Sequence[tuple["Cache", int]], width: int) -> None:
        """Hold these rows in place of the present ones. Other caches are used up."""
        self._copy_past(rows, width)
        lengths = [cache.source_lengths[row] for cache, row in rows]
        for tensor in self._layout.source:
            joined = np.zeros(tensor.shape_for(len(rows), max(lengths)), tensor.dtype)
            for place, (cache, row) in enumerate(rows):
                joined[tensor.index(slice(place, place + 1), 0, lengths[place])] = (
                    cache.source[tensor.name][
                        tensor.index(slice(row, row + 1), 0, lengths[place])
                    ]
                )
            for cache, _ in rows:
                cache.source.pop(tensor.name, None)
            self.source[tensor.name] = joined
        self.source_lengths = lengths

    def _copy_past(self, rows: Sequence[tuple["Cache", int]], width: int) -> None:
        """Each old tensor is freed as soon as it is copied, so memory never doubles."""
        lengths = [cache.lengths[row] for cache, row in rows]
        for tensor in self._layout.past:
            name, shape = tensor.name, tensor.shape_for(len(rows), width)
            spare = (width - max(lengths)) * math.prod(shape[tensor.length_axis + 1 :])
            block = np.zeros(math.prod(shape) + spare, tensor.dtype)
            window = block[: math.prod(shape)].reshape(shape)
            for place, (cache, row) in enumerate(rows):
                length, end = lengths[place], cache.width
                window[tensor.index(slice(place, place + 1), width - length, width)] = (
                    cache.past[name][
                        tensor.index(slice(row, row + 1), end - length, end)
                    ]
                )
            for cache, _ in rows:
                cache.past.pop(name, None)
                cache._blocks.pop(name, None)  # noqa: SLF001 (of this same class)
            self.past[name], self._blocks[name] = window, block
        self.lengths, self.width = lengths, width
