"""A matrix of weights that is read a few rows at a time."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ..core.tensors import Array

# A strip of this many values stays in the CPU's cache while it is converted.
_STRIP_VALUES = 1 << 18


class Rows(Protocol):
    """An array, or anything else from which a range of rows can be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


class Matrix:
    """The rows of all `parts`, one below the other.

    In a product, each row has the weights of one column of the result.
    """

    def __init__(self, *parts: Rows) -> None:
        self._parts = parts
        self.rows = sum(part.shape[0] for part in parts)
        self.columns = parts[0].shape[1]

    def strips(self) -> Iterator[tuple[slice, Array]]:
        """Yields consecutive ranges of rows, with their values in FP32."""
        # Fewer rows would not fill a cache line where a strip is transposed.
        count = max(_STRIP_VALUES // self.columns, 64)
        done = 0
        for part in self._parts:
            for start in range(0, part.shape[0], count):
                stop = min(start + count, part.shape[0])
                values = np.ascontiguousarray(part[start:stop], np.float32)
                yield slice(done + start, done + stop), values
            done += part.shape[0]
