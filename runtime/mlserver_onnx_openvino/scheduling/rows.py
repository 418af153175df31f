"""Batches by rows: requests whose tensors have equal shapes share a run."""

import math
from collections import deque
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from ..core.tensors import Tensors
from .jobs import Batch, Job, Occupancy

# More work than this is shared among the idle instances, and never runs on the loop.
WORTH_A_THREAD_SECONDS = 0.005


class RowBatching:
    """Stacks requests along the first axis, if all their other dimensions are equal.

    A job has one item: the inputs of the graph.
    """

    def __init__(self, max_rows: int, optional_inputs: Collection[str] = ()) -> None:
        self.capacity = max_rows
        # Batching was verified without these, and they may have no rows at all.
        self._optional_inputs = frozenset(optional_inputs)

    def key(self, inputs: Tensors) -> Hashable | None:
        """Returns the key by which requests share a run, or None to run alone."""
        shapes = []
        rows = 0
        for name, array in inputs.items():
            shape = array.shape
            if name in self._optional_inputs:
                return None
            # All inputs must have rows, and equally many.
            if not (shape and shape[0]) or rows not in (0, shape[0]):
                return None
            shapes.append((name, shape[1:]))
            rows = shape[0]
        return frozenset(shapes) or None

    def cost(self, inputs: Tensors) -> int:
        # It is also asked of requests without a key: of scalars, or of no input at all.
        for array in inputs.values():
            return array.shape[0] if array.shape else 1
        return 1

    def weigh(self, job: Job) -> None:
        job.key = self.key(job.items[0])
        job.cost = 1 if job.key is None else self.cost(job.items[0])

    def take(self, queue: deque[Job], load: Occupancy) -> list[Batch]:
        """Takes the oldest job, and as many with its key as fit, keeping the order."""
        capacity = self.capacity
        backlog = len(queue) * queue[0].cost
        first = queue.popleft()
        if load.times.estimate(first.key, backlog) > WORTH_A_THREAD_SECONDS:
            # Take an even share of all the work, both queued and running. Otherwise one
            # instance may go on with large batches, and another with single requests.
            work = backlog + sum(load.running)
            fair_share = math.ceil(work / load.instances)
            capacity = min(capacity, fair_share, math.ceil(backlog / load.idle))
        jobs = [first]
        skipped = []
        room = capacity - first.cost
        while queue and room > 0 and first.key is not None:
            job = queue.popleft()
            if job.key == first.key and job.cost <= room:
                jobs.append(job)
                room -= job.cost
            else:
                skipped.append(job)
        queue.extendleft(reversed(skipped))
        return [[(job, 0) for job in jobs]]

    def rows(self, batch: Batch) -> int:
        return sum([job.cost for job, _ in batch])

    def collate(self, requests: Sequence[Tensors]) -> Tensors:
        if len(requests) == 1:
            return requests[0]
        return {
            name: np.concatenate([inputs[name] for inputs in requests])
            for name in requests[0]
        }

    def split(self, outputs: Tensors, requests: Sequence[Tensors]) -> list[Tensors]:
        if len(requests) == 1:
            return [outputs]
        costs = [self.cost(inputs) for inputs in requests]
        rows = sum(costs)
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise ValueError(f"expected {rows} rows in output {name!r}")
        parts = []
        end = 0
        for cost in costs:
            start = end
            end = end + cost
            parts.append({name: array[start:end] for name, array in outputs.items()})
        return parts
