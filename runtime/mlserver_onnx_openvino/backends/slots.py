"""Bounds how many requests are in some stage at a time."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

from ..core.errors import TimedOut


class Slots:
    """Requests get a slot in the order in which they ask. It is for the event loop."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    @contextlib.asynccontextmanager
    async def take(self, deadline: float) -> AsyncIterator[None]:
        """Raises `TimedOut` if no slot is free by `deadline`, on `time.monotonic`."""
        seconds = deadline - time.monotonic() if deadline < math.inf else None
        try:
            async with asyncio.timeout(seconds):
                await self._free.acquire()
        except TimeoutError:
            raise TimedOut.in_queue() from None
        try:
            yield
        finally:
            self._free.release()
