"""Runs a batch on an instance, and hands its results to the jobs."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..core.errors import RequestError, as_request_error
from ..core.logs import request_id
from ..core.messages import InferResult, Placement
from ..core.runs import active_runs
from ..engine.runner import Runner
from .jobs import Batch, Job


class Outcome(NamedTuple):
    """The result of one run."""

    batch: Batch
    results: Sequence[Any] | RequestError
    ended_at: float = 0.0
    rows: int = 0
    diverted: bool = False


def run_batch(
    runner: Runner, instance: int, batch: Batch, on_rerun: Callable[[], None]
) -> Iterator[Outcome]:
    """Runs the items together or, if that fails, one by one. Yields after each run.

    Alone, each item gets its own result or error, so a bad request harms no other.
    """
    if len(batch) > 1:
        try:
            outcome = _run(runner, instance, batch)
        except Exception:
            on_rerun()
        else:
            yield outcome
            return
    for job, index in batch:
        if job.future.done():
            continue
        token = request_id.set(job.request_id)
        try:
            outcome = _run(runner, instance, [(job, index)])
        except Exception as error:
            outcome = Outcome([(job, index)], as_request_error(error))
        finally:
            request_id.reset(token)
        yield outcome


def _run(runner: Runner, instance: int, batch: Batch) -> Outcome:
    policy = batch[0][0].policy
    items = [job.items[index] for job, index in batch]
    active_runs.begin([job.call for job, _ in batch])
    try:
        run = runner.run(instance, policy.collate(items), batched=len(batch) > 1)
        results = policy.split(run.outputs, items)
    finally:
        active_runs.end()
    if len(results) != len(batch):
        raise RequestError(f"the graph gave {len(results)} rows for {len(batch)} texts")
    return Outcome(batch, results, time.monotonic(), policy.rows(batch), run.diverted)


def complete(outcomes: Sequence[Outcome], placement: Placement) -> None:
    """Resolves each job that has failed or is whole. Call it on the event loop."""
    for batch, results, ended_at, rows, diverted in outcomes:
        if isinstance(results, RequestError):
            fail(batch[0][0], results)
            continue
        sizes: tuple[int, ...] = (rows,)
        for at, (job, index) in enumerate(batch):
            started = job.started_at or job.queued_at
            queued = started - job.queued_at
            took = ended_at - started
            run = InferResult({}, queued, took, placement, sizes, diverted)
            sizes = ()
            if len(job.items) > 1:
                _collect(job, index, results[at], run)
            elif not job.future.done():
                job.future.set_result((run, (results[at],)))


def _collect(job: Job, index: int, result: Any, run: InferResult) -> None:
    results, earlier = job.finished or ({}, None)
    if earlier:
        run.batch_rows = earlier.batch_rows + run.batch_rows
        run.diverted |= earlier.diverted
    results[index] = result
    job.finished = (results, run)
    if len(results) == len(job.items) and not job.future.done():
        job.future.set_result((run, [results[n] for n in range(len(results))]))


def fail(job: Job, error: RequestError) -> None:
    if not job.future.done():
        job.future.set_exception(error)
