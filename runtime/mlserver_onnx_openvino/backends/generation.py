"""A model that generates text, loaded in this process."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

import numpy as np

from ..core.errors import InvalidRequest, RequestError
from ..core.logs import logger, printable
from ..core.messages import (
    SMALL_BYTES,
    InferRequest,
    InferResult,
    ModelInfo,
    Statistics,
    TaskInfo,
)
from ..core.requests import ChatRequest, TokenizeRequest
from ..core.tensors import Tensors
from ..core.threads import WorkerThreads
from ..generation import token_tensors
from ..generation.engine import GenerationEngine
from ..generation.jobs import GenerationJob, Update
from ..generation.layout import Stage
from ..generation.scheduler import GenerationScheduler, Limits
from ..generation.sequence import SequenceSpec
from ..tasks.base import GeneratorTask, RoundsTask
from .preprocessing import make_items, tokenize
from .rounds import RoundsRunner
from .slots import Slots
from .spec import InProcessBackend, ModelSpec

_DEFAULT_SEQUENCES = 32
# A prefill has runs of this many tokens. Longer ones are hardly faster, and all
# streams stand still during each.
_CHUNK_TOKENS = 128
_CHUNKS_A_STEP = 2
_TOKENISING_THREADS = 2
_PROMPTS_A_TURN = 8
_SCHEMA_THREADS = 4
_BYTES_A_TOKEN = 4


class GenerationBackend(InProcessBackend):
    """Has a request's prompts tokenised, and passes on the scheduler's updates."""

    def __init__(
        self,
        spec: ModelSpec,
        task: GeneratorTask,
        info: TaskInfo | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._name = spec.name
        self._task = task
        plan = spec.verification.generation
        assert plan
        for warning in task.warnings:
            logger.warning("model %r: %s", spec.name, printable(warning))
        if reason := plan.unfused_reason:
            logger.info("model %r is not fused, as %s", spec.name, printable(reason))
        chunk = min(_CHUNK_TOKENS, spec.options.max_batch_tokens)
        self._engine = engine = GenerationEngine(
            spec.name, plan, spec.tuning, spec.open_workspace(), chunk
        )
        sequences = spec.tuning.max_batch_size or _DEFAULT_SEQUENCES
        limits = Limits(
            sequences,
            task.cache_bytes,
            chunk * _CHUNKS_A_STEP,
            task.keeps_prefixes,
        )
        weights = plan.stages[Stage.STEP].weight_bytes
        self._scheduler = GenerationScheduler(engine.decoder, weights, limits, loop)
        self._threads = WorkerThreads(_TOKENISING_THREADS)
        # Schemas are compiled apart, so that a slow one holds up no plain request.
        self._schema_threads = WorkerThreads(_SCHEMA_THREADS)
        # A request with a schema has a process of its own for as long as it lasts.
        self._grammar_slots = Slots(2 * sequences)
        self._rounds = (
            RoundsRunner(task, self._scheduler, self._threads, sequences)
            if isinstance(task, RoundsTask)
            else None
        )
        self.info = ModelInfo(
            task.signature,
            task.raw_signature,
            engine.placement,
            instances=1,
            task=info,
            max_sequences=limits.sequences,
        )

    async def infer(self, request: InferRequest) -> InferResult:
        if isinstance(body := request.body, TokenizeRequest):
            threads = self._threads
            placement = self.info.placement
            return await tokenize(
                self._task, body, request.deadline, threads, placement
            )
        (result,) = [part async for part in self._generate(request, False)]
        return result

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        return self._generate(request, not request.raw)

    def statistics(self) -> Statistics:
        return self._scheduler.statistics()

    def shut_down(self) -> None:
        self._threads.close()
        self._schema_threads.close()
        self._scheduler.close()
        self._engine.close()

    async def _generate(
        self, request: InferRequest, is_stream: bool
    ) -> AsyncGenerator[InferResult, None]:
        engine = self._engine
        if "attention_mask" in request.inputs:
            raise InvalidRequest(
                f"model {self._name!r} generates text. To serve its graph instead, set "
                '"pipeline": {"type": "none"} in parameters.extra'
            )
        if not request.body:
            self.info.signature_for(request.raw).check(request.inputs, self._name)
        if self._rounds:
            diversions = engine.diversions
            result = await self._rounds.run(request, engine.placement)
            yield replace(
                result,
                placement=engine.placement,
                diverted=engine.diversions > diversions,
            )
            return
        received_at = time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            threads = self._threads
            if _has_grammar(request):
                await stack.enter_async_context(
                    self._grammar_slots.take(request.deadline)
                )
                threads = self._schema_threads
            specs, _ = await make_items(self._task, request, threads, _PROMPTS_A_TURN)
            if grammar := specs[0].grammar:
                stack.callback(grammar.close)
            results = self._run_job(request, specs, is_stream, received_at)
            async with contextlib.aclosing(results):
                async for result in results:
                    yield result

    async def _run_job(
        self,
        request: InferRequest,
        specs: list[SequenceSpec],
        is_stream: bool,
        received_at: float,
    ) -> AsyncGenerator[InferResult, None]:
        engine = self._engine
        tokens = sum(
            len(spec.prompt.encoder_inputs) + len(spec.prompt.tokens) for spec in specs
        )
        if request.hold and (size := tokens * _BYTES_A_TOKEN) > SMALL_BYTES:
            request.hold(size)
        job = GenerationJob(request, specs, is_stream, received_at)
        diversions = engine.diversions
        is_last = False
        self._scheduler.submit(job)
        try:
            while not is_last:
                update = await job.updates.get()
                if isinstance(update, RequestError):
                    raise update
                started_at = job.started_at or received_at
                is_last = update.progress.is_last
                yield InferResult(
                    _outputs(request, update),
                    started_at - received_at,
                    time.monotonic() - started_at,
                    engine.placement,
                    tuple(update.batch_rows),
                    diverted=is_last and engine.diversions > diversions,
                    progress=update.progress,
                )
        finally:
            job.is_over = True


def _has_grammar(request: InferRequest) -> bool:
    if isinstance(request.body, ChatRequest) and request.body.holds_calls:
        return True
    return request.parameters.get("response_format") not in (None, {"type": "text"})


def _outputs(request: InferRequest, update: Update) -> Tensors:
    if request.raw:
        return token_tensors.write_rows(update.tokens, request.inputs)
    reasons = [reason or "" for reason in update.progress.finish_reasons]
    return {
        name: np.array([text.encode() for text in texts], object)
        for name, texts in (("text_output", update.texts), ("finish_reason", reasons))
    }
