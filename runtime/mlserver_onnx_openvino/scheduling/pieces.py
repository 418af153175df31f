"""Runs a large request a few rows at a time, so that others pass between the runs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..core.errors import TooLarge
from ..core.messages import InferResult
from ..core.tensors import Array, Tensors
from ..core.threads import all_or_none

# Outputs of more than this are copied in a thread.
_INLINE_BYTES = 1 << 20
# A million tiny rows would otherwise spend minutes on the overhead of their runs. Under
# the default size limit, a piece that this enlarges still has at most 128 KiB.
_MAX_PIECES = 1024
REST_SECONDS = 24 * 3600
_Piece = TypeVar("_Piece")


async def in_turns(
    pieces: Iterable[_Piece],
    run: Callable[[_Piece, float], Awaitable[InferResult]],
    instances: int,
    deadline: float,
) -> InferResult:
    """Queues only one piece of a request for each instance at a time.

    So other requests get their turn in between, and no further piece runs once the
    caller has left. Only the first piece has to start by `deadline`. The result sums up
    the runs, and has no outputs.
    """
    numbered = enumerate(pieces)
    started = time.monotonic()
    runs = list[InferResult]()

    async def work() -> None:
        for number, piece in numbered:
            start_by = deadline if number == 0 else deadline + REST_SECONDS
            runs.append(await run(piece, start_by))
            runs[-1].outputs = {}

    await all_or_none([asyncio.create_task(work()) for _ in range(instances)])
    queued = runs[0].queued_seconds
    took = time.monotonic() - started - queued
    rows = (r.batch_rows for r in runs)
    diverted = any(each.diverted for each in runs)
    return InferResult({}, queued, took, runs[-1].placement, sum(rows, ()), diverted)


class UnevenPieces(Exception):
    """The outputs of the pieces do not fit together, so the request must run whole."""


async def run_in_pieces(
    inputs: Tensors,
    run: Callable[[Tensors, float], Awaitable[InferResult]],
    rows_of_next: Callable[[], int],
    instances: int,
    deadline: float,
    max_output_bytes: float,
) -> InferResult:
    """Runs one request, whose rows must be independent, a few rows at a time."""
    total = len(next(iter(inputs.values())))
    outputs = dict[str, Array]()

    def slices() -> Iterator[slice]:
        start = 0
        while start < total:
            count = max(rows_of_next(), math.ceil(total / _MAX_PIECES))
            end = min(start + count, total)
            yield slice(start, end)
            start = end

    async def run_piece(rows: slice, start_by: float) -> InferResult:
        result = await run({name: a[rows] for name, a in inputs.items()}, start_by)
        if not outputs:
            outputs.update(_allocate(result.outputs, total, max_output_bytes))
        if sum(array.nbytes for array in result.outputs.values()) > _INLINE_BYTES:
            await asyncio.to_thread(_fill, outputs, rows, result.outputs)
        else:
            _fill(outputs, rows, result.outputs)
        return result

    whole = await in_turns(slices(), run_piece, instances, deadline)
    return replace(whole, outputs=outputs)


def _allocate(first: Tensors, rows: int, max_bytes: float) -> Tensors:
    size = rows * sum(a.itemsize * math.prod(a.shape[1:]) for a in first.values())
    if size > max_bytes:
        raise TooLarge(
            f"the outputs would take {size} bytes, over the limit of "
            f"{max_bytes:.0f} (the model's `max_memory_bytes`)"
        )
    return {name: np.empty((rows, *a.shape[1:]), a.dtype) for name, a in first.items()}


def _fill(whole: Tensors, rows: slice, piece: Tensors) -> None:
    for name, array in piece.items():
        if whole[name][rows].shape != array.shape:
            raise UnevenPieces
        whole[name][rows] = array
