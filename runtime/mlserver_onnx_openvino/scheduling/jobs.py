"""A request in the queue, and what the scheduler asks of a batch policy."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from ..core.messages import InferResult
from ..core.runs import current_call
from ..core.tensors import Tensors
from .run_times import RunTimes


class Job:
    """One request's items. They may run in several batches, with those of others."""

    # The cost and the index of each item that is still in the queue, cheapest first.
    waiting: list[tuple[int, int]]
    # The cost of all waiting items.
    cost = 0
    # Jobs with equal keys take equally long for each unit of cost.
    key: Hashable | None = None
    started_at: float | None = None
    finished, diverted = 0, False
    batch_rows: tuple[int, ...] = ()

    def __init__(
        self, id: str, policy: "BatchPolicy", items: Sequence[Any], deadline: float
    ) -> None:
        """Made on the event loop. Its first run does not start after `deadline`."""
        self.request_id, self.policy, self.items = id, policy, items
        self.queued_at, self.deadline = time.monotonic(), deadline
        self.future: asyncio.Future[InferResult] = asyncio.Future()
        self.call = current_call.get()
        # A result for each item. The event loop fills these in.
        self.results: list[Any] = [None] * len(items)
        policy.weigh(self)


# The items of one run: each is a job, and the index of the item in it.
Batch = list[tuple[Job, int]]


class Occupancy(NamedTuple):
    """What a model's instances are doing, when one of them takes a batch."""

    instances: int
    # The cost of the work of each busy instance.
    running: Sequence[int]
    times: RunTimes

    @property
    def idle(self) -> int:
        return self.instances - len(self.running)


class BatchPolicy(Protocol):
    """Says which items share a run, and how they become the tensors of one.

    If `collate` or `split` raises, the items of that batch are run one by one.
    """

    def weigh(self, job: Job) -> None:
        """Sets `waiting`, `cost` and `key`. It is called on the event loop."""

    def take(self, queue: deque[Job], load: Occupancy) -> list[Batch]:
        """Removes the next runs from the queue, whose first job is of this policy.

        It is called under the scheduler's lock. The runs are answered together.
        """

    def collate(self, items: Sequence[Any], /) -> Tensors:
        """The graph's inputs. This and `split` run on the instance's thread."""

    def split(self, outputs: Tensors, items: Sequence[Any], /) -> Sequence[Any]:
        """A result for each item."""

    def rows(self, batch: Batch) -> int:
        """The size of a batch, for the metrics."""
