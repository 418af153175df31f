"""Keeps the KV entries of earlier sequences, for later ones that start the same way."""

import array
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence

from ..native.pages import PAGE_TOKENS
from .cache import Block

# Only whole blocks match, so that no caller can guess another's prompt token by token
# from the time to a reply. A block is one page, so a paged cache need not copy it.
BLOCK_TOKENS = PAGE_TOKENS


def extend_keys(keys: list[bytes], tokens: Sequence[int], salt: bytes) -> None:
    """Adds a key for each new whole block.

    A key covers all tokens up to its block's end.
    """
    first = len(keys) * BLOCK_TOKENS
    for start in range(first, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        block = array.array("i", tokens[start : start + BLOCK_TOKENS])
        before = keys[-1] if keys else hashlib.sha256(salt).digest()
        keys.append(hashlib.sha256(before + block.tobytes()).digest())


class PrefixCache:
    """Blocks of entries by their keys, for one thread.

    The least recently used block is evicted first. A sequence's blocks are marked as
    used from its end to its start, so no block outlives one that it depends on.
    """

    def __init__(self, block_bytes: int) -> None:
        self._blocks = OrderedDict[bytes, Block]()
        self._block_bytes = block_bytes
        self.evictions = 0

    @property
    def size(self) -> int:
        return len(self._blocks) * self._block_bytes

    def match(self, keys: Sequence[bytes]) -> list[Block]:
        """Returns the blocks of the leading keys, up to the first that is unknown."""
        known = itertools.takewhile(self._blocks.__contains__, keys)
        return [self._blocks[key] for key in known]

    def store(
        self, keys: Sequence[bytes], read: Callable[[int], Block], max_bytes: float
    ) -> None:
        """`read` gives the block at an index of `keys`. Only new blocks are read."""
        keys = keys[: int(min(max(max_bytes, 0) / self._block_bytes, len(keys)))]
        new = [index for index, key in enumerate(keys) if key not in self._blocks]
        self._touch([key for key in keys if key in self._blocks])
        self.trim(max_bytes - len(new) * self._block_bytes)
        for index in new:
            self._blocks[keys[index]] = read(index)
        self._touch(keys)

    def trim(self, max_bytes: float) -> None:
        while self._blocks and self.size > max_bytes:
            self._blocks.popitem(last=False)
            self.evictions += 1

    def _touch(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self._blocks.move_to_end(key)
