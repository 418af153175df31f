"""Runs a task's steps before the graph, and bounds the tensors that they prepare.

A few kilobytes of images become megabytes of floats. So a request waits in its small
form until the tensors that were prepared before it have been used.
"""

import asyncio
import itertools
import time
from collections.abc import Iterator
from typing import Any

from np_gzip_core.limits import max_request_bytes

from ..core.errors import TimedOut
from ..core.messages import InferRequest, InferResult, Placement
from ..core.parameters import Parameters
from ..core.tensors import Tensors
from ..core.threads import WorkerThreads
from ..tasks.base import GraphTask, Task
from ..tasks.requests import TokenizeRequest


async def make_items(
    task: Task,
    request: InferRequest,
    parameters: Parameters,
    threads: WorkerThreads,
    items_per_turn: int,
) -> list[Any]:
    """Preprocesses a request, a few items at a time, so that requests take turns."""

    def lazily() -> Iterator[Any]:
        yield from task.preprocess(request, parameters)

    source = lazily()
    items = list[Any]()
    while True:
        new_items: list[Any] = await threads.start_by(
            request.deadline, list, itertools.islice(source, items_per_turn)
        )
        items += new_items
        if len(new_items) < items_per_turn:
            return items


async def tokenize(
    task: Task,
    body: TokenizeRequest,
    deadline: float,
    threads: WorkerThreads,
    placement: Placement,
) -> InferResult:
    started = time.monotonic()
    reply = await threads.start_by(deadline, task.tokenize, body)
    return InferResult({}, 0, time.monotonic() - started, placement, reply=reply)


class Collator:
    """Collates items in `threads`, and bounds the tensors that wait.

    It is for the event loop.
    """

    def __init__(self, task: GraphTask, threads: WorkerThreads) -> None:
        self._task = task
        self._threads = threads
        self._turns = asyncio.Semaphore(threads.count)
        self._held_bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def collate(self, item: Any, deadline: float) -> tuple[Tensors, int]:
        """Returns the graph's inputs, and the size to pass to `release` after their
        run.
        """
        try:
            async with asyncio.timeout(deadline - time.monotonic()) as waiting:
                async with self._turns:
                    await self._has_room.wait()
                    waiting.reschedule(None)
                    inputs = await self._threads.start_by(
                        deadline, self._task.collate, [item]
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
