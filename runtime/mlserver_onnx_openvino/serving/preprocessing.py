"""Keeps a pipeline from preparing far more tensors than its model can take.

A few kilobytes of pictures become megabytes of floats. So a request waits in its small
form until the tensors that were prepared before it have been used.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from np_gzip_core.limits import max_request_bytes

from ..core.errors import TimedOut
from ..core.messages import InferRequest
from ..core.tensors import Tensors
from .threads import WorkerThreads

Step = Callable[[Tensors, Mapping[str, Any]], Tensors]


class Preprocessor:
    """Used on the event loop. The step runs in `threads`, which has `count`."""

    def __init__(self, step: Step, threads: WorkerThreads, count: int) -> None:
        self._step, self._threads = step, threads
        self._turns = asyncio.Semaphore(count)
        self._held_bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def prepare(self, request: InferRequest) -> tuple[Tensors, int]:
        """The graph's inputs, and the size to pass to `release` after their use."""
        try:
            async with asyncio.timeout(request.deadline - time.monotonic()) as waiting:
                async with self._turns:
                    await self._has_room.wait()
                    waiting.reschedule(None)
                    inputs = await self._threads.start_by(
                        request.deadline, self._step, request.inputs, request.parameters
                    )
        except TimeoutError:
            raise TimedOut.in_queue() from None
        size = sum(array.nbytes for array in inputs.values())
        self._held_bytes += size
        if self._held_bytes >= max_request_bytes():
            self._has_room.clear()
        return inputs, size

    def release(self, size: int) -> None:
        self._held_bytes -= size
        if self._held_bytes < max_request_bytes():
            self._has_room.set()
