"""A request in the queue, and what the scheduler asks of a batch policy."""

import asyncio
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..core.messages import InferResult
from ..core.tensors import Tensors
from .run_times import RunTimes


@dataclass(slots=True, eq=False)
class Job:
    """One request's items. They may run in several batches, with those of others."""

    request_id: str
    policy: "BatchPolicy"
    items: Sequence[Any]
    queued_at: float
    # The first of its runs does not start after this.
    deadline: float
    # It gets how the items were run, and a result for each.
    future: asyncio.Future[tuple[InferResult, Sequence[Any]]]
    call: int
    # The cost of all waiting items.
    cost: int = 0
    # Jobs with equal keys take equally long for each unit of cost.
    key: Hashable | None = None
    started_at: float | None = None
    # For a job of several items, `waiting` has the cost and the index of each item that
    # waits, cheapest first. `finished` has the results by index, and the runs so far.
    waiting: list[tuple[int, int]] = field(init=False)
    finished: tuple[dict[int, Any], InferResult] | None = None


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
        """Sets `cost`, and `key` or `waiting`. It is called on the event loop."""

    def take(self, queue: deque[Job], load: Occupancy) -> list[Batch]:
        """Removes the next runs from the queue, whose first job is of this policy.

        It is called under the scheduler's lock. The runs are answered together.
        """

    def collate(self, items: Sequence[Any], /) -> Tensors:
        """Returns the graph's inputs. This and `split` run on the instance's thread."""

    def split(self, outputs: Tensors, items: Sequence[Any], /) -> Sequence[Any]:
        """Returns a result for each item."""

    def rows(self, batch: Batch) -> int:
        """Returns the size of a batch, for the metrics."""
