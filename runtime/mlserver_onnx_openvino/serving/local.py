"""A model that is loaded in this process."""

import functools
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from ..core import strings
from ..core.errors import InvalidRequest
from ..core.labels import Labels, labels_by_output, width_of
from ..core.logs import logger
from ..core.messages import (
    Backend,
    InferRequest,
    InferResult,
    ModelInfo,
    Statistics,
    Task,
)
from ..core.tensors import Tensors, listed
from ..engine.engine import Engine
from ..pipelines.common import FIRST_ROW, PictureTask
from ..pipelines.runner import PipelineRunner
from ..scheduling.pieces import Pieces, UnevenPieces
from ..scheduling.policy import RowBatching
from ..scheduling.scheduler import Scheduler
from ..scheduling.text_runs import TextModel
from ..scheduling.texts import TextLimits
from .admission import SMALL_BYTES
from .loop_path import run_in_groups
from .preprocessing import Preprocessor
from .recipe import Recipe
from .text_path import find_text_limits, run_text_task
from .threads import WorkerThreads, run_detached

# Without a `max_batch_size`, a request that would take longer than this runs in pieces.
_PIECE_SECONDS = 0.5


class _Parts(NamedTuple):
    """What a load makes in its thread."""

    engine: Engine
    pipeline: PipelineRunner | None
    task: Task | None
    texts: tuple[TextModel, TextLimits] | None


class LocalBackend(Backend):
    """Checks a request, preprocesses it, has it scheduled, and postprocesses it."""

    @classmethod
    async def open(
        cls,
        recipe: Recipe,
        pipeline: PipelineRunner | None,
        task: Task | None,
        on_close: Callable[[], None],
    ) -> "LocalBackend":
        """`on_close` is called in a thread."""

        def open_all() -> _Parts:
            name, options = recipe.name, recipe.options
            engine = Engine(name, recipe.plan, recipe.tuning, recipe.open_workspace())
            texts = None
            if pipeline and pipeline.loop_task:
                pipeline.loop_task.try_graph(lambda x: engine.runner.run(0, x).outputs)
            if pipeline and (text_task := pipeline.text_task):
                limits = find_text_limits(
                    name, text_task, engine, options.max_batch_tokens
                )
                texts = text_task, limits
            return _Parts(engine, pipeline, task, texts)

        parts = await run_detached(open_all, discard=lambda parts: parts.engine.close())
        return cls(recipe, parts, on_close)

    def __init__(
        self, recipe: Recipe, parts: _Parts, on_close: Callable[[], None]
    ) -> None:
        engine, pipeline, task, texts = parts
        self._name, self._engine, self._pipeline = recipe.name, engine, pipeline
        self._on_close = on_close
        self._graph = graph = engine.plan.signature
        self._guards = engine.plan.guards
        self._max_memory_bytes = recipe.tuning.max_memory_bytes
        optional = [spec.name for spec in graph.optional_inputs]
        self._policy = RowBatching(max(engine.max_batch_size, 1), optional)
        self._scheduler = Scheduler(engine.runner, self._policy, recipe.cpus, texts)
        self._has_text = any(
            spec.datatype == "BYTES" for spec in graph.all_inputs + graph.outputs
        )
        runner = engine.runner
        threads = runner.instances * runner.instance_threads
        self._threads = WorkerThreads(threads)
        if pipeline:
            step = pipeline.preprocess
            self._preprocessor = Preprocessor(step, self._threads, threads)
        labels, graph_labels = self._assign_labels(recipe.labels)
        self.info = ModelInfo(
            pipeline.signature if pipeline else graph,
            graph,
            runner.placement,
            runner.instances,
            engine.max_batch_size,
            task,
            labels=labels,
            graph_labels=graph_labels,
        )

    def _assign_labels(
        self, from_file: Labels
    ) -> tuple[dict[str, Labels], dict[str, Labels]]:
        pipeline, from_graph = self._pipeline, self._engine.plan.labels
        served = raw = labels_by_output(self._graph, from_file, from_graph)
        if pipeline and pipeline.is_built_in:
            served = {}
        elif pipeline:
            served = labels_by_output(pipeline.signature, from_file, from_graph)
        if from_file and from_file not in [*served.values(), *raw.values()]:
            logger.warning(
                "model %r: labels.txt is not used, as its %d lines fit no output. The "
                "outputs have %s classes",
                self._name,
                len(from_file),
                [width_of(spec) or 1 for spec in self._graph.outputs],
            )
        return served, raw

    def infer(self, request: InferRequest) -> Awaitable[InferResult]:
        if self._pipeline and not request.raw:
            return self._run_pipeline(self._pipeline, request)
        if not request.inputs:
            refuse_no_inputs(request, self.info, self._name)
        self._graph.check(request.inputs, self._name)
        return self._run_graph(request.id, request.inputs, request.deadline)

    def statistics(self) -> Statistics:
        return self._scheduler.statistics()

    async def close(self) -> None:
        """Waits for the runs that have begun, as those cannot be interrupted."""

        def close_all() -> None:
            self._scheduler.close()
            self._engine.close()
            self._on_close()

        self._threads.close()
        await run_detached(close_all)

    async def _run_pipeline(
        self, pipeline: PipelineRunner, request: InferRequest
    ) -> InferResult:
        pipeline.signature.check(request.inputs, self._name)
        if task := pipeline.text_task:
            return await run_text_task(task, request, self._scheduler, self._threads)
        run = functools.partial(self._run_steps, pipeline)
        if loop := pipeline.loop_task:
            return await run_in_groups(loop, request, run, self._threads)
        if pipeline.picture_task:
            return await self._run_pictures(pipeline.picture_task, request, run)
        return await run(request)

    async def _run_pictures(
        self,
        task: PictureTask,
        request: InferRequest,
        run: Callable[[InferRequest], Awaitable[InferResult]],
    ) -> InferResult:
        """A few kilobytes become megabytes of pixels, so each piece is decoded late."""
        files = request.inputs["image"]
        each = task.pictures_a_run(len(files)) or max(self._engine.max_batch_size, 1)
        if len(files) <= each:
            return await run(request)

        def run_piece(rows: slice, deadline: float) -> Awaitable[InferResult]:
            parameters = {**request.parameters, FIRST_ROW: rows.start}
            inputs = {"image": files[rows]}
            return run(
                replace(
                    request, inputs=inputs, parameters=parameters, deadline=deadline
                )
            )

        pieces = Pieces(len(files), lambda: each, self._max_memory_bytes)
        return await pieces.run(run_piece, self.info.instances, request.deadline)

    async def _run_steps(
        self, pipeline: PipelineRunner, request: InferRequest
    ) -> InferResult:
        inputs, size = await self._preprocessor.prepare(request)
        hold = request.hold if size > SMALL_BYTES else None
        try:
            if hold:
                hold(size)
            result = await self._run_graph(request.id, inputs, request.deadline)
            result.outputs = await self._threads.run(
                pipeline.postprocess, result.outputs, inputs, request.parameters
            )
        finally:
            self._preprocessor.release(size)
        if hold:
            hold(-size)
        return result

    def _run_graph(
        self, identifier: str, inputs: Tensors, deadline: float
    ) -> Awaitable[InferResult]:
        if self._guards.length_limits and len(inputs) == len(self._graph.inputs):
            self._guards.refuse_too_long(inputs, self._name)
        run = self._run_on_text if self._has_text else self._schedule
        return run(identifier, inputs, deadline)

    async def _run_on_text(
        self, identifier: str, inputs: Tensors, deadline: float
    ) -> InferResult:
        inputs = await self._threads.run(strings.to_text, inputs, self._name)
        result = await self._schedule(identifier, inputs, deadline)
        result.outputs = await self._threads.run(strings.to_bytes, result.outputs)
        return result

    def _schedule(
        self, identifier: str, inputs: Tensors, deadline: float
    ) -> Awaitable[InferResult]:
        rows = self._policy.cost(inputs)
        if (
            rows > 1
            and not self._engine.plan.unbatched_reason
            and (key := self._policy.key(inputs)) is not None
        ):
            row_bytes = sum(array.nbytes for array in inputs.values()) / rows
            rows_of_next = functools.partial(self._rows_of_a_piece, key, row_bytes)
            if rows > rows_of_next():
                pieces = Pieces(rows, rows_of_next, self._max_memory_bytes)
                return self._run_in_pieces(identifier, inputs, deadline, pieces)
        return self._scheduler.run(identifier, inputs, deadline)

    def _rows_of_a_piece(self, key: Hashable, row_bytes: float) -> int:
        """A power of two unless the settings say, as each new shape costs time."""
        if most := self._engine.max_batch_size:
            return most
        seconds = self._scheduler.estimate(key)
        seconds = seconds or self._engine.plan.seconds_a_byte * row_bytes
        return 1 << max(int(_PIECE_SECONDS / max(seconds, 1e-9)).bit_length() - 1, 0)

    async def _run_in_pieces(
        self, identifier: str, inputs: Tensors, deadline: float, pieces: Pieces
    ) -> InferResult:
        def run(rows: slice, start_by: float) -> Awaitable[InferResult]:
            piece = {name: array[rows] for name, array in inputs.items()}
            return self._scheduler.run(identifier, piece, start_by)

        try:
            return await pieces.run(run, self.info.instances, deadline)
        except UnevenPieces:
            return await self._scheduler.run(identifier, inputs, deadline)


def refuse_no_inputs(request: InferRequest, info: ModelInfo, model: str) -> None:
    """`generate` takes a misspelt input for a parameter, which leaves it with none."""
    task = info.task
    if not request.inputs and task and not task.problem and info.is_for_graph(()):
        raise InvalidRequest(
            f"model {model!r}: expected inputs "
            f"{listed(sorted(info.signature.input_names))}, or those of its graph, "
            f"{listed(spec.name for spec in info.graph_signature.inputs)}"
        )
