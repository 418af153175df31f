"""The way of a request to `text_to_text`: a run for each length of text."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from ..core.errors import RequestError
from ..core.messages import InferRequest, InferResult
from ..pipelines.common import LoopTask
from .threads import WorkerThreads

# Once a request has had a run, the rest of it is given this long to follow.
_REST_SECONDS = 24 * 3600


async def run_in_groups(
    task: LoopTask,
    request: InferRequest,
    run: Callable[[InferRequest], Awaitable[InferResult]],
    threads: WorkerThreads,
) -> InferResult:
    given, deadline = request.inputs["text_input"], request.deadline
    groups = await threads.start_by(
        deadline, task.groups, request.inputs, request.parameters
    )
    texts, parts = np.empty(len(given), object), []
    for rows in groups:
        inputs = {"text_input": given[rows]}
        parts.append(await run(replace(request, inputs=inputs, deadline=deadline)))
        made = parts[-1].outputs["text_output"]
        if len(made) < len(rows):
            raise RequestError(f"the graph gave {len(made)} rows for {len(rows)} texts")
        # A graph with a fixed number of rows was filled up with copies.
        texts[rows], deadline = made[: len(rows)], time.monotonic() + _REST_SECONDS
    return InferResult(
        {"text_output": texts},
        parts[0].queued_seconds,
        sum(part.run_seconds for part in parts),
        parts[-1].placement,
        tuple(rows for part in parts for rows in part.batch_rows),
        any(part.diverted for part in parts),
    )
