"""A request in the queue, and the running of several as one batch."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import RequestError, as_request_error
from ..core.logs import request_id
from ..core.messages import InferResult
from ..core.tensors import Tensors
from ..engine.runner import Runner, RunOutput

_Shapes = dict[str, tuple[int, ...]]


@dataclass(slots=True, eq=False)
class Job:
    request_id: str
    inputs: Tensors
    # Jobs with equal keys may share a run. None: this one runs alone.
    key: _Shapes | None
    rows: int
    queued_at: float
    deadline: float
    future: asyncio.Future[InferResult]
    waiting: bool = False


Outcome = tuple[Job, InferResult | RequestError]


def batch_key(inputs: Tensors) -> tuple[_Shapes | None, int]:
    """What must match for requests to be stacked, and this request's rows."""
    key, rows = {}, 0
    for name, array in inputs.items():
        shape = array.shape
        if not (shape and shape[0] and rows in (0, shape[0])):
            return None, 1
        key[name], rows = shape[1:], shape[0]
    return (key, rows) if rows else (None, 1)


def run_jobs(runner: Runner, instance: int, jobs: list[Job]) -> Iterator[list[Outcome]]:
    """Yields the outcomes of each run: one for all jobs, or else one for each."""
    if len(jobs) > 1 and (outcomes := _run_together(runner, instance, jobs)):
        yield outcomes
    else:
        for job in jobs:
            yield [(job, _run_alone(runner, instance, job))]


def deliver(outcomes: Sequence[Outcome]) -> None:
    for job, outcome in outcomes:
        if job.future.done():
            continue
        if isinstance(outcome, InferResult):
            job.future.set_result(outcome)
        else:
            job.future.set_exception(outcome)


def _run_alone(runner: Runner, instance: int, job: Job) -> InferResult | RequestError:
    token = request_id.set(job.request_id)
    started = time.monotonic()
    try:
        answer = runner.run(instance, job.inputs)
    except Exception as error:
        return as_request_error(error)
    finally:
        request_id.reset(token)
    return _result(runner, job, answer, started, job.rows)


def _run_together(
    runner: Runner, instance: int, jobs: list[Job]
) -> list[Outcome] | None:
    """None if anything goes wrong: alone, each job gets its own answer or error."""
    started, rows = time.monotonic(), sum(job.rows for job in jobs)
    try:
        inputs = {
            name: np.concatenate([job.inputs[name] for job in jobs])
            for name in jobs[0].inputs
        }
        outputs = runner.run(instance, inputs, batched=True).outputs
    except Exception:
        return None
    if any(array.shape[:1] != (rows,) for array in outputs.values()):
        return None
    outcomes: list[Outcome] = []
    end = 0
    for job in jobs:
        start, end = end, end + job.rows
        own = RunOutput({name: array[start:end] for name, array in outputs.items()})
        outcomes.append((job, _result(runner, job, own, started, 0 if start else rows)))
    return outcomes


def _result(
    runner: Runner, job: Job, answer: RunOutput, started: float, rows: int
) -> InferResult:
    queued, ran = started - job.queued_at, time.monotonic() - started
    return InferResult(
        answer.outputs, queued, ran, runner.placement, rows, answer.diverted
    )
