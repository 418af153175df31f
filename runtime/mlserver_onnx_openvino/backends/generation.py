"""A model that generates text, loaded in this process."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from ..config.model_info import ModelInfo, ModelKind
from ..core.errors import InvalidRequest
from ..core.logs import logger, printable
from ..core.messages import (
    SMALL_BYTES,
    InferRequest,
    InferResult,
    Placement,
    Statistics,
)
from ..core.threads import WorkerThreads
from ..generation.decoder import Decoder
from ..generation.engine import GenerationEngine
from ..generation.jobs import GenerationJob, Update
from ..generation.layout import Stage
from ..generation.model_runner import ModelRunner
from ..generation.scheduler import Limits
from ..generation.spec import SequenceSpec
from ..generation.speculation.speculator import Speculator, allows_speculation
from ..generation.text import token_tensors
from ..tasks.base import GeneratorTask, MultiStepTask
from ..tasks.requests import TokenizeRequest
from .multi_step import MultiStepRunner
from .preprocessing import make_items, tokenize
from .slots import Slots
from .spec import InProcessBackend, ModelSpec

_DEFAULT_SEQUENCES = 32
# A prefill reads this many tokens in each run. Longer runs are hardly faster, and all
# streams stand still during a run.
_CHUNK_TOKENS = 128
# With a paged cache, the streams take part in each run. While there are any, a run
# reads only this many tokens of prompts for each thread, so that they keep flowing.
_PAGED_CHUNK_TOKENS = 256
_TOKENS_PER_THREAD = 24
# A draft model reads a prompt in runs of this length, one with each step.
_DRAFT_CHUNK_TOKENS = 512
_TOKENISING_THREADS = 2
_PROMPTS_PER_TURN = 8
_SCHEMA_THREADS = 4
_BYTES_PER_TOKEN = 4


class GenerationBackend(InProcessBackend):
    """Turns a request into sequences, and passes on the engine's updates for them."""

    def __init__(
        self,
        spec: ModelSpec,
        task: GeneratorTask,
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
        if reason := plan.no_native_reason:
            message = "model %r does not use our native operators, as %s"
            logger.info(message, spec.name, printable(reason))
        is_paged = plan.layout.is_paged
        chunk = _PAGED_CHUNK_TOKENS if is_paged else _CHUNK_TOKENS
        chunk = min(chunk, spec.options.max_batch_tokens)
        self._runner = ModelRunner(
            spec.name, plan, spec.tuning, spec.open_workspace(), chunk
        )
        sequences = spec.tuning.max_batch_size or _DEFAULT_SEQUENCES
        limits = Limits(
            sequences,
            task.cache_bytes,
            _TOKENS_PER_THREAD * spec.tuning.threads if is_paged else chunk,
            task.keeps_prefixes,
        )
        weights = plan.stages[Stage.STEP].weight_bytes
        self._draft_runner: ModelRunner | None = None
        speculator = None
        if task.speculates and allows_speculation(plan.layout):
            speculator = Speculator(plan.layout, self._open_draft(spec.draft))
        self._engine = GenerationEngine(
            self._runner.decoder, weights, limits, loop, speculator
        )
        self._threads = WorkerThreads(_TOKENISING_THREADS)
        # Schemas are compiled apart, so that a slow one holds up no plain request.
        self._schema_threads = WorkerThreads(_SCHEMA_THREADS)
        # A request with a schema has a process of its own for as long as it lasts.
        self._grammar_slots = Slots(2 * sequences)
        self._multi_step = None
        if isinstance(task, MultiStepTask):
            self._multi_step = MultiStepRunner(
                task, self._engine, self._threads, sequences
            )
        is_rounded = plan.whole.tolerance.overall
        self.info = ModelInfo(
            ModelKind.GENERATOR,
            task.signature,
            task.raw_signature,
            self._runner.placement,
            instances=1,
            task=spec.describe(task),
            max_sequences=sequences,
            f32_weight_bytes=0 if is_rounded else plan.whole.weight_bytes,
        )

    async def infer(self, request: InferRequest) -> InferResult:
        body = request.body
        if isinstance(body, TokenizeRequest):
            return await tokenize(
                self._task, body, request.deadline, self._threads, self.info.placement
            )
        (result,) = [part async for part in self._generate(request, is_stream=False)]
        return result

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        return self._generate(request, is_stream=not request.raw)

    def statistics(self) -> Statistics:
        return self._engine.statistics()

    def shut_down(self) -> None:
        self._threads.close()
        self._schema_threads.close()
        self._engine.close()
        self._runner.close()
        if self._draft_runner:
            self._draft_runner.close()

    def _open_draft(self, spec: ModelSpec | None) -> Decoder | None:
        if spec is None:
            return None
        plan = spec.verification.generation
        assert plan
        try:
            self._draft_runner = ModelRunner(
                spec.name, plan, spec.tuning, spec.open_workspace(), _DRAFT_CHUNK_TOKENS
            )
        except BaseException:
            self._runner.close()
            raise
        logger.info("model %r has a draft model, which guesses its tokens", self._name)
        return self._draft_runner.decoder

    async def _generate(
        self, request: InferRequest, is_stream: bool
    ) -> AsyncGenerator[InferResult, None]:
        self._check_inputs(request)
        parameters = self._task.parameters_of(request)
        runner = self._runner
        diversions_before = runner.diversions
        if self._multi_step:
            parts = self._multi_step.run(request, parameters, runner.placement)
            async with contextlib.aclosing(parts):
                async for result in parts:
                    result.placement = runner.placement
                    result.diverted = runner.diversions > diversions_before
                    diversions_before = runner.diversions
                    yield result
            return
        received_at = time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            threads = self._threads
            if self._task.compiles_grammar(request, parameters):
                slot = self._grammar_slots.take(request.deadline)
                await stack.enter_async_context(slot)
                threads = self._schema_threads
            specs = await make_items(
                self._task, request, parameters, threads, _PROMPTS_PER_TURN
            )
            _hold_prompts(request, specs)
            job = GenerationJob(request, specs, is_stream, received_at)
            stack.callback(job.end)
            self._engine.submit(job)
            is_last = False
            while not is_last:
                update = await job.next_update()
                is_last = update.stats.is_last
                result = _as_result(request, job, update, runner.placement)
                result.diverted = is_last and runner.diversions > diversions_before
                yield result

    def _check_inputs(self, request: InferRequest) -> None:
        if request.body:
            return
        # This is most likely a client of the export's own graph.
        if "attention_mask" in request.inputs:
            raise InvalidRequest(
                f"model {self._name!r} generates text. To serve its graph instead, set "
                '"pipeline": {"type": "none"} in parameters.extra'
            )
        self.info.signature_for(request.raw).check(request.inputs, self._name)


def _hold_prompts(request: InferRequest, specs: list[SequenceSpec]) -> None:
    """Counts the prompts' tokens against the server's memory budget."""
    tokens = sum(
        len(spec.prompt.encoder_inputs) + len(spec.prompt.tokens) for spec in specs
    )
    size = tokens * _BYTES_PER_TOKEN
    if request.hold and size > SMALL_BYTES:
        request.hold(size)


def _as_result(
    request: InferRequest, job: GenerationJob, update: Update, placement: Placement
) -> InferResult:
    started_at = job.started_at or job.received_at
    result = InferResult(
        {},
        started_at - job.received_at,
        time.monotonic() - started_at,
        placement,
        tuple(update.batch_rows),
        generation=update.stats,
    )
    if request.raw:
        token_ids = [delta.token_ids for delta in update.output.all_deltas()]
        result.outputs = token_tensors.write_rows(token_ids, request.inputs)
    else:
        result.reply = update.output
    return result
