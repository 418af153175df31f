"""Decides how many models load at a time."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from ..core.resources import available_cpus, free_memory

_MAX_CONCURRENT_LOADS = 4
# After this long, a load no longer holds up the next one, so a stuck load blocks
# nothing.
_SLOT_SECONDS = 3
# Verification takes roughly this: a Python process, and several copies of the weights.
_BASE_BYTES = 256 << 20
_COPIES = 4
_POLL_SECONDS = 0.05

# For each load in this process, this has when it began and the memory that it may need.
_loads: dict[object, tuple[float, int]] = {}


@contextlib.asynccontextmanager
async def load_slot(file_bytes: int) -> AsyncIterator[None]:
    """Waits until the machine has the cores and the memory for another load."""
    needed = _BASE_BYTES + _COPIES * file_bytes
    key = object()
    while _loads and not _has_room(needed):
        await asyncio.sleep(_POLL_SECONDS)
    _loads[key] = time.monotonic(), needed
    try:
        yield
    finally:
        del _loads[key]


def _has_room(needed: int) -> bool:
    since = time.monotonic() - _SLOT_SECONDS
    # The older loads have taken their memory by now, so `free_memory` counts it
    # already.
    recent = [size for started, size in _loads.values() if started > since]
    slots = min(max(available_cpus(), 2), _MAX_CONCURRENT_LOADS)
    return len(recent) < slots and sum(recent) + needed <= free_memory()
