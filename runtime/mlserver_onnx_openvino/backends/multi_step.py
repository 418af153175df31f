"""Runs a request of a task whose next sequences depend on those before."""

import math
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from ..core.messages import GenerationStats, InferRequest, InferResult, Placement, Reply
from ..core.parameters import Parameters
from ..core.threads import WorkerThreads
from ..generation.engine import GenerationEngine
from ..generation.jobs import GenerationJob, Update
from ..generation.spec import SequenceSpec
from ..tasks.base import MultiStepTask
from ..tasks.steps import Steps
from .slots import Slots


class MultiStepRunner:
    """Drives a `MultiStepTask`, on the event loop.

    A request has only a few sequences at a time, so a long request takes turns with
    short ones. At most `slots` requests are in a step at once.
    """

    def __init__(
        self,
        task: MultiStepTask,
        engine: GenerationEngine,
        threads: WorkerThreads,
        slots: int,
    ) -> None:
        self._task = task
        self._engine = engine
        self._threads = threads
        self._slots = Slots(slots)

    async def run(
        self, request: InferRequest, parameters: Parameters, placement: Placement
    ) -> AsyncGenerator[InferResult, None]:
        """Yields any parts that the task has for a stream, and then its reply."""
        received_at = time.monotonic()
        started_at = None
        steps = self._task.steps(request, parameters)
        stats = GenerationStats(0, is_first=True, is_last=True)
        batch_rows = list[int]()
        tokens = None
        is_last = False
        while not is_last:
            # Only the first step can time out in the queue.
            async with self._slots.take(math.inf if started_at else request.deadline):
                if started_at is None:
                    started_at = time.monotonic()
                    if request.hold:
                        request.hold(self._task.bytes_per_request)
                step, is_last = await self._threads.run(_advance, steps, tokens)
                tokens = None
                if isinstance(step, list):
                    update = await self._generate(request, step)
                    tokens = [delta.token_ids for delta in update.output.all_deltas()]
                    batch_rows += update.batch_rows
                    _add_stats(stats, update.stats)
            if isinstance(step, Reply):
                yield InferResult(
                    {},
                    started_at - received_at,
                    time.monotonic() - started_at,
                    placement,
                    tuple(batch_rows) if is_last else (),
                    reply=step,
                    generation=stats if is_last else GenerationStats(0, is_first=False),
                )

    async def _generate(
        self, request: InferRequest, specs: list[SequenceSpec]
    ) -> Update:
        request = replace(request, deadline=math.inf)
        job = GenerationJob(request, specs, False, time.monotonic())
        self._engine.submit(job)
        try:
            return await job.next_update()
        finally:
            job.end()


def _advance(
    steps: Steps[Reply], tokens: list[list[int]] | None
) -> tuple[list[SequenceSpec] | Reply | None, bool]:
    """Returns the next step or the reply, and whether it is the reply.

    A future cannot carry `StopIteration`.
    """
    try:
        return next(steps) if tokens is None else steps.send(tokens), False
    except StopIteration as end:
        return end.value, True


def _add_stats(total: GenerationStats, step: GenerationStats) -> None:
    total.prompt_tokens += step.prompt_tokens
    total.completion_tokens += step.completion_tokens
    total.prefill_seconds = total.prefill_seconds or step.prefill_seconds
    total.first_token_seconds += step.first_token_seconds
    total.token_gaps += step.token_gaps
