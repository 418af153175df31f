"""Batch policies: which requests may share a run, and how they are put together."""

from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

import numpy as np

from ..core.tensors import Tensors


class BatchPolicy(Protocol):
    """Tells the scheduler how to batch one model's requests.

    `key` and `cost` are called on the event loop, once for each request, and must be
    cheap. `collate` and `split` are called on the thread that runs the batch. If either
    raises, the requests of that batch are run one by one.
    """

    # The largest total cost of a batch. A request that costs more is run alone.
    capacity: int

    def key(self, inputs: Tensors) -> Hashable | None:
        """Requests with equal keys may share a run. None: this one runs alone."""

    def cost(self, inputs: Tensors) -> int:
        """How much of a batch's capacity a request with a key takes, from 1 up."""

    def collate(self, requests: Sequence[Tensors]) -> Tensors:
        """Combine the inputs of several requests into the inputs of one run."""

    def split(self, outputs: Tensors, costs: Sequence[int]) -> list[Tensors]:
        """Divide a run's outputs among its requests, in the order of `collate`."""


class RowBatching:
    """Stacks requests along the first axis, if all their other dimensions are equal."""

    def __init__(self, max_rows: int, optional_inputs: Collection[str] = ()) -> None:
        self.capacity = max_rows
        # Batching was verified without these, and they may have no rows at all.
        self._optional_inputs = frozenset(optional_inputs)

    def key(self, inputs: Tensors) -> Hashable | None:
        shapes, rows = [], 0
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
        # It is also asked of requests without a key, whose first input may be a scalar.
        shape = next(iter(inputs.values())).shape
        return shape[0] if shape else 1

    def collate(self, requests: Sequence[Tensors]) -> Tensors:
        return {
            name: np.concatenate([inputs[name] for inputs in requests])
            for name in requests[0]
        }

    def split(self, outputs: Tensors, costs: Sequence[int]) -> list[Tensors]:
        rows = sum(costs)
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise ValueError(f"expected {rows} rows in output {name!r}")
        parts, end = [], 0
        for cost in costs:
            start, end = end, end + cost
            parts.append({name: array[start:end] for name, array in outputs.items()})
        return parts
