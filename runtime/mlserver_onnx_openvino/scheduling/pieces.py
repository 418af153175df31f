"""Runs a large request a few rows at a time, so that others pass between the runs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import numpy as np

from ..core.errors import TooLarge
from ..core.messages import InferResult
from ..core.tensors import Tensors

# Takes the rows of one run, and the time after which it must not start.
RunPiece = Callable[[slice, float], Awaitable[InferResult]]
# Outputs of more than this are copied in a thread.
_INLINE_BYTES = 1 << 20
# A million tiny rows would otherwise spend minutes on the overhead of their runs. Under
# the default size limit, a piece that this enlarges still has at most 128 KiB.
_MOST_PIECES = 1024
_REST_SECONDS = 24 * 3600


class UnevenPieces(Exception):
    """The outputs of the pieces do not fit together, so the request must run whole."""


class Pieces:
    """One request, whose rows must be independent. Use it on the event loop.

    Only one piece for each instance is queued at a time. So other requests get their
    turn in between, and no further piece runs once the caller has left.
    """

    def __init__(
        self, rows: int, rows_of_next: Callable[[], int], max_output_bytes: float
    ) -> None:
        self._rows, self._rows_of_next = rows, rows_of_next
        self._max_output_bytes, self._taken = max_output_bytes, 0
        self._whole: InferResult | None = None

    async def run(self, run: RunPiece, instances: int, deadline: float) -> InferResult:
        started = time.monotonic()
        tasks = [
            asyncio.create_task(self._work(run, deadline)) for _ in range(instances)
        ]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        whole = next(filter(None, results))
        whole.run_seconds = time.monotonic() - started - whole.queued_seconds
        return whole

    async def _work(self, run: RunPiece, deadline: float) -> InferResult | None:
        while (start := self._taken) < self._rows:
            count = max(self._rows_of_next(), math.ceil(self._rows / _MOST_PIECES))
            self._taken = min(start + count, self._rows)
            rows = slice(start, self._taken)
            # Once the first piece has begun, the request is no longer waiting.
            result = await run(rows, deadline + _REST_SECONDS * bool(start))
            whole = self._whole = self._whole or self._allocate(result)
            whole.placement = result.placement
            whole.diverted |= result.diverted
            whole.batch_rows += result.batch_rows
            size = sum(array.nbytes for array in result.outputs.values())
            if size > _INLINE_BYTES:
                await asyncio.to_thread(_fill, whole.outputs, rows, result.outputs)
            else:
                _fill(whole.outputs, rows, result.outputs)
        return self._whole

    def _allocate(self, first: InferResult) -> InferResult:
        size = self._rows * sum(
            array.itemsize * math.prod(array.shape[1:])
            for array in first.outputs.values()
        )
        if size > self._max_output_bytes:
            raise TooLarge(
                f"the outputs would take {size} bytes, over the limit of "
                f"{self._max_output_bytes:.0f} (the model's `max_memory_bytes`)"
            )
        outputs = {
            name: np.empty((self._rows, *array.shape[1:]), array.dtype)
            for name, array in first.outputs.items()
        }
        return InferResult(outputs, first.queued_seconds, 0, first.placement)


def _fill(whole: Tensors, rows: slice, piece: Tensors) -> None:
    for name, array in piece.items():
        if whole[name][rows].shape != array.shape:
            raise UnevenPieces
        whole[name][rows] = array
