"""Runs a request through a task: its items, their runs, and the reply."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any

from ..core.errors import panics_as_errors
from ..core.messages import SMALL_BYTES, InferRequest, InferResult
from ..core.tensors import Tensors
from ..core.threads import WorkerThreads
from ..scheduling.pieces import REST_SECONDS, in_turns
from ..scheduling.scheduler import Scheduler
from ..scheduling.tokens import TokenBatching
from ..tasks.base import GraphTask
from .preprocessing import Collator, make_items

# This takes a request's id, the graph's inputs and a deadline.
RunGraph = Callable[[str, Tensors, float], Awaitable[InferResult]]
_ITEMS_PER_TURN = 64
# Postprocessing this many results takes about as long as handing them to a thread.
_QUICK_RESULTS = 8


class TaskRunner:
    """Runs on the event loop.

    With a `policy`, the items are texts that it batches by length.
    """

    def __init__(
        self,
        task: GraphTask,
        policy: TokenBatching | None,
        scheduler: Scheduler,
        run_graph: RunGraph,
        threads: WorkerThreads,
        items_at_once: int,
    ) -> None:
        self.task = task
        self._policy = policy
        self._scheduler = scheduler
        self._run_graph = run_graph
        self._threads = threads
        self._items_at_once = items_at_once
        self._collator = Collator(task, threads)

    async def run(self, request: InferRequest) -> InferResult:
        task = self.task
        threads = self._threads
        parameters = task.parameters_of(request)
        if task.is_quick(request):
            with panics_as_errors():
                items = list(task.preprocess(request, parameters))
        else:
            items = await make_items(
                task, request, parameters, threads, _ITEMS_PER_TURN
            )
        if self._policy:
            size = sum(text.ids.nbytes + text.types.nbytes for text in items)
            if request.hold and size > SMALL_BYTES:
                request.hold(size)
            result, results = await self._scheduler.run_items(
                request.id, self._policy, items, request.deadline
            )
            result.tokens = sum(len(text.ids) for text in items)
        else:
            result, results = await self._run_each(request, items)
        if len(results) <= _QUICK_RESULTS:
            result.outputs = task.postprocess(results, request, parameters)
        else:
            result.outputs = await threads.run(
                task.postprocess, results, request, parameters
            )
        return result

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        """Yields a result for each item, in order. Only a few run ahead of the caller.

        The first runs alone, so that it is ready soonest.
        """
        task = self.task
        parameters = task.parameters_of(request)
        items = deque(
            await make_items(task, request, parameters, self._threads, _ITEMS_PER_TURN)
        )
        runs = deque[asyncio.Task[tuple[InferResult, Any]]]()

        def start(deadline: float) -> None:
            run = self._run_one(request, items.popleft(), deadline)
            runs.append(asyncio.create_task(run))

        start(request.deadline)
        try:
            while runs:
                part, result = await runs[0]
                runs.popleft()
                while items and len(runs) < self._items_at_once:
                    start(request.deadline + REST_SECONDS)
                part.outputs = task.postprocess([result], request, parameters)
                yield part
        finally:
            for run in runs:
                run.cancel()
            await asyncio.gather(*runs, return_exceptions=True)

    async def _run_each(
        self, request: InferRequest, items: list[Any]
    ) -> tuple[InferResult, Sequence[Any]]:
        results: list[Any] = [None] * len(items)

        async def run(index: int, deadline: float) -> InferResult:
            part, results[index] = await self._run_one(request, items[index], deadline)
            return part

        pieces = range(len(items))
        result = await in_turns(pieces, run, self._items_at_once, request.deadline)
        return result, results

    async def _run_one(
        self, request: InferRequest, item: Any, deadline: float
    ) -> tuple[InferResult, Any]:
        inputs, size = await self._collator.collate(item, deadline)
        hold = request.hold if size > SMALL_BYTES else None
        try:
            if hold:
                hold(size)
            run = await self._run_graph(request.id, inputs, deadline)
            outputs = run.outputs
            run.outputs = {}
            (result,) = await self._threads.run(self.task.split, outputs, [item])
        finally:
            self._collator.release(size)
        if hold:
            hold(-size)
        return run, result
