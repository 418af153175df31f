"""Arrays for the KV caches, whose unused parts can go back to the system."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np

from ..core.tensors import Array

# With this flag of Linux, memory counts only once it is touched.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def mapped_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    # A fault for each small page would take longer than copying a prefix does.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def release(whole: Array, part: Array) -> None:
    """Frees the memory pages within a contiguous part of what `mapped_zeros` made."""
    assert isinstance(whole.base, mmap.mmap)
    start = part.ctypes.data - whole.ctypes.data
    skipped = -start % mmap.PAGESIZE
    if (size := (part.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        whole.base.madvise(mmap.MADV_DONTNEED, start + skipped, size)
