"""Numbers that all front ends add to, so that the server has one set of limits.

They lie in shared memory, as a row of cells each. Every front end writes only its own
cell of a row, which takes no lock and leaves nothing behind when it is lost.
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


class Fixed(enum.IntEnum):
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


class Table:
    """`descriptor` is its file. Without one, it makes a new table."""

    # For a further front end to set before its first use of a `Tally`.
    inherited: "Table | None" = None

    def __init__(self, width: int, own: int = 0, descriptor: int = -1) -> None:
        size = _ROWS * width * 8
        if descriptor < 0 and width > 1:
            os.ftruncate(descriptor := os.memfd_create("tallies"), size)
        self.width = width
        self.own = own
        self.descriptor = descriptor
        self.cells = memoryview(mmap.mmap(descriptor, size)).cast("q")
        self.free: list[int] = []
        self._used = len(Fixed)

    def new_row(self) -> int:
        if not self.free:
            self.free.append(self._used)
            self._used += 1
        return self.free.pop()

    def clear(self, frontend: int) -> None:
        """Takes back all that a lost front end had added."""
        np.asarray(self.cells)[frontend : self._used * self.width : self.width] = 0


@functools.cache
def table() -> Table:
    return Table.inherited or Table(server_settings().frontend_count())


class Tally:
    """Only the event loop adds to it. Pickled, it is the same one in any front end."""

    __slots__ = ("__weakref__", "_cells", "_own", "_row")

    def __init__(self, row: int | None = None) -> None:
        shared = table()
        if row is None:
            weakref.finalize(self, shared.free.append, row := shared.new_row())
        self._row = row
        self._own = shared.own
        self._cells = shared.cells[row * shared.width : (row + 1) * shared.width]

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, (self._row,)

    def add(self, amount: int) -> None:
        self._cells[self._own] += amount

    def set(self, own_part: int) -> None:
        self._cells[self._own] = own_part

    def total(self) -> int:
        return sum(self._cells)
