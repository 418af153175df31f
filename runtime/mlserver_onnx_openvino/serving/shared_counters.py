"""Counters that all front ends add to, so that the server has one set of limits.

Each counter is a row of cells in shared memory. A front end writes only its own cell,
which needs no lock and is easy to clear when that front end is lost.
"""

import enum
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np

from ..config.server_settings import server_settings

# Memory is taken only for the rows in use. A version of a model has three.
_ROWS = 1 << 18


class FixedCounter(enum.IntEnum):
    """The rows that belong to no model."""

    HELD_BYTES = 0
    UNROUTED_REQUESTS = 1
    UNROUTED_BYTES = 2
    # How often a request has found no room in the memory budget.
    SHORTAGES = 3
    # How often the set of served models has changed.
    CHANGES = 4
    # The REST requests that are being answered, as of the last report.
    REST_REQUESTS = 5


class CounterTable:
    """The shared memory.

    It maps the file of `descriptor`, or else makes a new table.
    """

    # Another front end sets this before its first use of a counter.
    inherited: "CounterTable | None" = None

    def __init__(self, width: int, column: int = 0, descriptor: int = -1) -> None:
        size = _ROWS * width * 8
        if descriptor < 0 and width > 1:
            descriptor = os.memfd_create("counters")
            os.ftruncate(descriptor, size)
        self.width = width
        self.column = column
        self.descriptor = descriptor
        self.cells = memoryview(mmap.mmap(descriptor, size)).cast("q")
        self.free: list[int] = []
        self._used = len(FixedCounter)

    def new_row(self) -> int:
        if not self.free:
            self.free.append(self._used)
            self._used += 1
        return self.free.pop()

    def clear(self, frontend: int) -> None:
        """Takes back all that a lost front end had added."""
        np.asarray(self.cells)[frontend : self._used * self.width : self.width] = 0


@functools.cache
def counter_table() -> CounterTable:
    return CounterTable.inherited or CounterTable(server_settings().frontend_count())


class SharedCounter:
    """A counter for the event loop.

    A pickled copy is the same counter in any front end.
    """

    __slots__ = ("__weakref__", "_cells", "_column", "_row")

    def __init__(self, row: int | None = None) -> None:
        shared = counter_table()
        if row is None:
            row = shared.new_row()
            weakref.finalize(self, shared.free.append, row)
        self._row = row
        self._column = shared.column
        self._cells = shared.cells[row * shared.width : (row + 1) * shared.width]

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCounter, (self._row,)

    def add(self, amount: int) -> None:
        self._cells[self._column] += amount

    def set(self, value: int) -> None:
        self._cells[self._column] = value

    def total(self) -> int:
        return sum(self._cells)
