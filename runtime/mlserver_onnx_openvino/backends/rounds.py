"""The way of a request through a task that generates in rounds."""

import math
import time
from dataclasses import replace

from ..core.errors import RequestError
from ..core.messages import InferRequest, InferResult, Placement, Progress
from ..core.tensors import Tensors
from ..core.threads import WorkerThreads
from ..generation.jobs import GenerationJob, Update
from ..generation.scheduler import GenerationScheduler
from ..generation.sequence import SequenceSpec
from ..tasks.base import Rounds, RoundsTask
from .slots import Slots


class RoundsRunner:
    """Used on the event loop. A request has one sequence at a time, so a long one
    takes turns with short ones. Only `places` of them are prepared at once."""

    def __init__(
        self,
        task: RoundsTask,
        scheduler: GenerationScheduler,
        threads: WorkerThreads,
        places: int,
    ) -> None:
        self._task = task
        self._scheduler = scheduler
        self._threads = threads
        self._slots = Slots(places)

    async def run(self, request: InferRequest, placement: Placement) -> InferResult:
        received_at = time.monotonic()
        started_at = 0.0
        task = self._task
        rounds = task.rounds(request, task.parameters_type.parse(request.parameters))
        progress = Progress(["stop"], 0, True, True)
        rows = list[int]()
        tokens = None
        while True:
            async with self._slots.take(math.inf if started_at else request.deadline):
                if not started_at and request.hold:
                    request.hold(task.round_bytes)
                started_at = started_at or time.monotonic()
                step = await self._threads.run(_advance, rounds, tokens)
                if step is None:
                    tokens = None
                    continue
                if not isinstance(step, SequenceSpec):
                    break
                update = await self._generate(request, step)
            (tokens,) = update.tokens
            own = update.progress
            rows += update.batch_rows
            progress.prompt_tokens += own.prompt_tokens
            progress.completion_tokens += own.completion_tokens
            progress.prefill_seconds = progress.prefill_seconds or own.prefill_seconds
            progress.first_token_seconds += own.first_token_seconds
            progress.token_gaps += own.token_gaps
        queued = started_at - received_at
        took = time.monotonic() - started_at
        return InferResult(
            step, queued, took, placement, tuple(rows), progress=progress
        )

    async def _generate(self, request: InferRequest, spec: SequenceSpec) -> Update:
        begun = replace(request, deadline=math.inf)
        job = GenerationJob(begun, [spec], False, time.monotonic())
        self._scheduler.submit(job)
        try:
            update = await job.updates.get()
        finally:
            job.is_over = True
        if isinstance(update, RequestError):
            raise update
        return update


def _advance(rounds: Rounds, tokens: list[int] | None) -> SequenceSpec | Tensors | None:
    """A future cannot carry a `StopIteration`."""
    try:
        return next(rounds) if tokens is None else rounds.send(tokens)
    except StopIteration as end:
        reply: Tensors = end.value
        return reply
