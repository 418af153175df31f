"""What the decoder needs of the KV cache of the sequences that share their steps."""

import abc
from collections.abc import Sequence

from ..core.tensors import Array, Tensors

# A copy of some of one sequence's entries, in a form that only its kind of cache reads.
Block = list[Array]


class Cache(abc.ABC):
    """The step graph's cache inputs, with a row for each sequence. For one thread."""

    # The tensors that grow with each token, and those of an encoder's output.
    past: Tensors
    source: Tensors
    # How many entries each row has in those, and how many the tensors of `past` hold.
    lengths: list[int]
    source_lengths: list[int]
    width: int

    @abc.abstractmethod
    def reserve(self, count: int) -> None:
        """Makes room for as many further tokens in each row."""

    @abc.abstractmethod
    def append(self, outputs: Tensors, count: int) -> None:
        """Takes in the result of a run on `count` tokens for each row."""

    @abc.abstractmethod
    def truncate(self, lengths: list[int]) -> None:
        """Drops each row's last entries, such as those of wrong guesses."""

    @abc.abstractmethod
    def read(self, row: int, start: int, stop: int) -> Block: ...

    @abc.abstractmethod
    def extend(self, blocks: Sequence[Block], count: int) -> None:
        """Appends the first `count` entries of the blocks to a cache of one row."""

    @abc.abstractmethod
    def regroup(self, rows: Sequence[tuple["Cache", int]]) -> list[int]:
        """Holds these rows in place of its own, and returns where each now is.

        A row that is named twice is copied. Other caches are used up.
        """

    def places_for(self, rows: Sequence[tuple["Cache", int]]) -> list[int]:
        """Where to put the rows so that as few as possible move."""
        places: dict[int, int] = {}
        for index, (cache, row) in enumerate(rows):
            if cache is self and row < len(rows):
                places.setdefault(row, index)
        free = (row for row in range(len(rows)) if row not in places)
        staying = {index: row for row, index in places.items()}
        return [staying[i] if i in staying else next(free) for i in range(len(rows))]
