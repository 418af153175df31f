"""A request in the queue, and the running of several as one batch."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from ..core.errors import RequestError, as_request_error
from ..core.logs import request_id
from ..core.messages import InferResult
from ..core.runs import active_runs
from ..core.tensors import Tensors
from ..engine.runner import Runner
from .policy import BatchPolicy
from .texts import TextJob


@dataclass(slots=True, eq=False)
class Job:
    request_id: str
    inputs: Tensors
    # As the model's `BatchPolicy` gives them.
    key: Hashable | None
    cost: int
    queued_at: float
    deadline: float
    future: asyncio.Future[InferResult]
    call: int
    # True while the job is in the queue, from which it can still be withdrawn.
    queued: bool = False


Completion = tuple[Job, InferResult | RequestError]


def run_jobs(
    runner: Runner,
    policy: BatchPolicy,
    instance: int,
    jobs: list[Job],
    on_rerun: Callable[[], None],
) -> Iterator[list[Completion]]:
    """Run the jobs as one batch or, if that fails, one by one. Yields after each run.

    Alone, each job gets its own result or error, so a bad request harms no other.
    """
    if len(jobs) > 1:
        if batch := _run_batch(runner, policy, instance, jobs):
            yield batch
            return
        on_rerun()
    for job in jobs:
        if not job.future.cancelled():
            yield [(job, _run_alone(runner, instance, job))]


def complete(
    completions: Sequence[tuple[Job | TextJob, InferResult | RequestError]],
) -> None:
    """Resolve the futures of the jobs. Call this on the event loop."""
    for job, result in completions:
        if job.future.done():
            continue
        if isinstance(result, InferResult):
            job.future.set_result(result)
        else:
            job.future.set_exception(result)


def _run_alone(runner: Runner, instance: int, job: Job) -> InferResult | RequestError:
    token = request_id.set(job.request_id)
    started = time.monotonic()
    active_runs.begin((job.call,))
    try:
        run = runner.run(instance, job.inputs)
    except Exception as error:
        return as_request_error(error)
    finally:
        active_runs.end()
        request_id.reset(token)
    waited, ran = started - job.queued_at, time.monotonic() - started
    return InferResult(
        run.outputs, waited, ran, runner.placement, (job.cost,), run.diverted
    )


def _run_batch(
    runner: Runner, policy: BatchPolicy, instance: int, jobs: list[Job]
) -> list[Completion] | None:
    started, costs = time.monotonic(), [job.cost for job in jobs]
    active_runs.begin([job.call for job in jobs])
    try:
        inputs = policy.collate([job.inputs for job in jobs])
        outputs = runner.run(instance, inputs, batched=True).outputs
        parts = policy.split(outputs, costs)
    except Exception:
        return None
    finally:
        active_runs.end()
    ran, placement = time.monotonic() - started, runner.placement
    results = [
        InferResult(part, started - job.queued_at, ran, placement)
        for job, part in zip(jobs, parts, strict=True)
    ]
    results[0].batch_rows = (sum(costs),)
    return list(zip(jobs, results, strict=True))
