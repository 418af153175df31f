"""A matrix of weights that is read a few rows at a time."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from ..core.resources import available_cpus
from ..core.tensors import Array

# A strip of this many values stays in the CPU's cache while it is converted.
_STRIP_VALUES = 1 << 18
# More threads would only wait for the GIL.
_MAX_THREADS = 8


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

    def strips(self) -> Iterator[Array]:
        """Yields consecutive ranges of rows, in FP32."""
        return (read() for _, read in self._readers())

    def for_each_strip(self, convert: Callable[[slice, Array], None]) -> None:
        """Calls `convert` with each range of rows and its values, in threads."""

        def work(reader: tuple[slice, Callable[[], Array]]) -> None:
            rows, read = reader
            convert(rows, read())

        with ThreadPoolExecutor(min(available_cpus(), _MAX_THREADS)) as pool:
            # Reading the results raises the first error, and cancels the rest.
            list(pool.map(work, self._readers()))

    def _readers(self) -> Iterator[tuple[slice, Callable[[], Array]]]:
        # Fewer rows would not fill a cache line where a strip is transposed.
        count = max(_STRIP_VALUES // self.columns, 64)
        done = 0
        for part in self._parts:
            for start in range(0, part.shape[0], count):
                stop = min(start + count, part.shape[0])
                read = functools.partial(_read, part, slice(start, stop))
                yield slice(done + start, done + stop), read
            done += part.shape[0]


def _read(part: Rows, rows: slice) -> Array:
    return np.ascontiguousarray(part[rows], np.float32)
