"""What the decoder needs of the KV cache of the sequences that share their steps."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.tensors import Tensors

# Some of one sequence's entries, in a form that only its type of cache reads.
Block = list[Any]


class Cache(abc.ABC):
    """The KV cache of some sequences, with a row for each. For one thread."""

    # The number of each row's entries: for its own tokens, and for the encoder's
    # output.
    lengths: list[int]
    source_lengths: list[int]

    @abc.abstractmethod
    def truncate(self, lengths: list[int]) -> None:
        """Drops each row's last entries, such as those of wrong guesses."""

    @abc.abstractmethod
    def read(self, row: int, start: int, stop: int) -> Block:
        """Returns one row's entries from `start` up to `stop`. They will not change."""

    @abc.abstractmethod
    def extend(self, blocks: Sequence[Block], count: int) -> None:
        """Appends the first `count` entries of the blocks to a cache of one row."""

    @abc.abstractmethod
    def regroup(self, rows: Sequence[tuple["Cache", int]]) -> list[int]:
        """Replaces its rows with these, and returns the new index of each.

        A row that is named twice is copied. The other caches must not be used
        afterwards.
        """


class Chunk(NamedTuple):
    """The tokens that one row of a cache reads in a run."""

    cache: Cache
    row: int
    tokens: Sequence[int]
    # How many of the last tokens need logits.
    logits_to_keep: int = 1


class DenseCache(Cache):
    """A cache whose rows have one capacity, and read equally many tokens in a run."""

    # These are the step graph's inputs. `past` has the tensors that grow with each
    # token, and `source` has those of the encoder's output.
    past: Tensors
    source: Tensors
    # The capacity of `past`.
    width: int

    @abc.abstractmethod
    def reserve(self, count: int) -> None:
        """Makes room for `count` more tokens in each row."""

    @abc.abstractmethod
    def append(self, outputs: Tensors, count: int) -> None:
        """Stores the result of a run on `count` tokens for each row."""

    def places_for(self, rows: Sequence[tuple[Cache, int]]) -> list[int]:
        """Returns a new index for each row, such that as few rows as possible move."""
        kept: dict[int, int] = {}
        for index, (cache, row) in enumerate(rows):
            if cache is self and row < len(rows):
                kept.setdefault(row, index)
        free = (row for row in range(len(rows)) if row not in kept)
        staying = {index: row for row, index in kept.items()}
        return [staying[i] if i in staying else next(free) for i in range(len(rows))]
