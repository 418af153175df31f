"""A model that generates text, loaded in this process."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace

import numpy as np

from ..core.errors import LoadError, RequestError, Unavailable
from ..core.labels import labels_by_output
from ..core.logs import logger, printable
from ..core.messages import (
    Backend,
    InferRequest,
    InferResult,
    ModelInfo,
    Statistics,
    Task,
)
from ..core.paths import without_paths
from ..core.tensors import Signature, Tensors
from ..engine.decoding.engine import GenerationEngine
from ..engine.decoding.layout import Stage
from ..pipelines.generation import token_tensors
from ..pipelines.generation.base import Generator
from ..scheduling.generation.jobs import GenerationJob, SequenceSpec, Update
from ..scheduling.generation.loop import GenerationLoop, Limits
from .admission import SMALL_BYTES
from .local import LocalBackend, refuse_no_inputs
from .recipe import Recipe
from .threads import WorkerThreads, run_detached

_USUAL_SEQUENCES = 32
# A prompt is read in runs of this many tokens. Longer ones are hardly faster, and all
# streams stand still during each.
_CHUNK_TOKENS, _CHUNKS_A_STEP = 128, 2
_TOKENISING_THREADS, _PROMPTS_A_TURN = 2, 8
_BYTES_A_TOKEN = 4


class GenerationBackend(Backend):
    """Has a request's prompts tokenised, and passes on what the loop makes of them."""

    @classmethod
    async def open(
        cls,
        recipe: Recipe,
        generator: Generator,
        task: Task,
        on_close: Callable[[], None],
    ) -> "GenerationBackend":
        """`on_close` is called in a thread."""
        chunk = min(_CHUNK_TOKENS, recipe.options.max_batch_tokens)
        for warning in generator.warnings:
            logger.warning("model %r: %s", recipe.name, printable(warning))
        engine = await run_detached(
            lambda: GenerationEngine(
                recipe.name, recipe.plan, recipe.tuning, recipe.open_workspace(), chunk
            ),
            discard=GenerationEngine.close,
        )
        return cls(recipe, engine, generator, task, on_close)

    def __init__(
        self,
        recipe: Recipe,
        engine: GenerationEngine,
        generator: Generator,
        task: Task,
        on_close: Callable[[], None],
    ) -> None:
        self._recipe, self._engine, self._generator = recipe, engine, generator
        self._on_close = on_close
        limits = Limits(
            recipe.tuning.max_batch_size or _USUAL_SEQUENCES,
            generator.cache_bytes,
            engine.decoder.chunk_tokens * _CHUNKS_A_STEP,
        )
        weight_bytes = engine.plan.stages[Stage.STEP].weight_bytes
        self._loop = GenerationLoop(engine.decoder, weight_bytes, limits)
        self._threads = WorkerThreads(_TOKENISING_THREADS)
        # Its session takes as much memory again, so it waits for its first request.
        self._bare_graph: asyncio.Task[LocalBackend] | None = None
        raw, labels = token_tensors.SIGNATURE, {}
        if bare := engine.plan.bare_graph:
            raw = bare.signature
            labels = labels_by_output(raw, recipe.labels, bare.labels)
        self.info = ModelInfo(
            Signature(generator.inputs, generator.outputs),
            raw,
            engine.placement,
            instances=1,
            task=task,
            max_sequences=limits.sequences,
            graph_labels=labels,
        )

    def infer(self, request: InferRequest) -> Awaitable[InferResult]:
        refuse_no_inputs(request, self.info, self._recipe.name)
        self.info.signature_for(request.raw).check(request.inputs, self._recipe.name)
        if request.raw and self._engine.plan.bare_graph:
            return self._run_bare_graph(request)
        return self._generate_whole(request)

    async def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        if request.raw:
            yield await self.infer(request)
            return
        self.info.signature.check(request.inputs, self._recipe.name)
        async with contextlib.aclosing(self._generate(request, True)) as parts:
            async for part in parts:
                yield part

    def statistics(self) -> Statistics:
        return self._loop.statistics()

    async def close(self) -> None:
        def close_all() -> None:
            self._loop.join()
            self._engine.close()
            self._on_close()

        self._threads.close()
        self._loop.close()
        if self._bare_graph:
            with contextlib.suppress(LoadError):
                await (await self._bare_graph).close()
        await run_detached(close_all)

    async def _generate_whole(self, request: InferRequest) -> InferResult:
        (result,) = [part async for part in self._generate(request, False)]
        return result

    async def _generate(
        self, request: InferRequest, is_stream: bool
    ) -> AsyncGenerator[InferResult, None]:
        received_at, engine, generator = time.monotonic(), self._engine, self._generator
        read = generator.from_tokens if request.raw else generator.from_texts
        reading, specs = read(request.inputs, request.parameters), list[SequenceSpec]()
        count = len(request.inputs["input_ids" if request.raw else "text_input"])
        # Requests take turns at the threads, a few prompts at a time.
        while len(specs) < max(count, 1):
            some = itertools.islice(reading, _PROMPTS_A_TURN)
            specs += await self._threads.start_by(request.deadline, list, some)
        tokens = sum(
            len(spec.prompt.source) + len(spec.prompt.tokens) for spec in specs
        )
        if request.hold and (size := tokens * _BYTES_A_TOKEN) > SMALL_BYTES:
            request.hold(size)
        job = GenerationJob(request, specs, is_stream, received_at)
        diversions, is_last = engine.diversions, False
        self._loop.submit(job)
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

    async def _run_bare_graph(self, request: InferRequest) -> InferResult:
        opening = self._bare_graph or asyncio.create_task(self._open_bare_graph())
        self._bare_graph = opening
        try:
            backend = await asyncio.shield(opening)
        except LoadError as error:
            self._bare_graph = None
            message = "cannot open the model's own graph"
            raise Unavailable(f"{message}: {without_paths(str(error))}") from None
        # The wait for the session was none in a queue.
        request.deadline = time.monotonic() + self._recipe.options.timeout
        return await backend.infer(request)

    async def _open_bare_graph(self) -> LocalBackend:
        folder = await run_detached(self._engine.workspace.restored)
        recipe = replace(self._recipe.for_bare_graph(), workspace=folder)
        return await LocalBackend.open(recipe, None, None, lambda: None)


def _outputs(request: InferRequest, update: Update) -> Tensors:
    if request.raw:
        return token_tensors.write_rows(update.tokens, request.inputs)
    reasons = [reason or "" for reason in update.progress.finish_reasons]
    return {
        name: np.array([text.encode() for text in texts], object)
        for name, texts in (("text_output", update.texts), ("finish_reason", reasons))
    }
