"""A model that is loaded in this process."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable

from ..config.labels import labels_by_output, width_of
from ..config.model_info import ModelInfo, ModelKind, TaskDetection
from ..core import strings
from ..core.errors import InvalidRequest
from ..core.logs import logger
from ..core.messages import InferRequest, InferResult, Statistics
from ..core.tensors import Labels, Tensors, listed
from ..core.threads import WorkerThreads
from ..engine.engine import Engine
from ..scheduling.pieces import UnevenPieces, run_in_pieces
from ..scheduling.rows import RowBatching
from ..scheduling.scheduler import Scheduler
from ..tasks.base import GraphTask
from ..tasks.custom.task import CustomTask
from ..tasks.requests import TokenizeRequest
from ..tasks.support.text_task import TextTask
from .preprocessing import tokenize
from .spec import InProcessBackend, ModelSpec
from .task_runner import TaskRunner

# Without a `max_batch_size`, a request that would take longer than this runs in pieces.
_PIECE_SECONDS = 0.5


class LocalBackend(InProcessBackend):
    """Checks a request, and has it run by the graph or by the model's task."""

    def __init__(
        self,
        spec: ModelSpec,
        task: GraphTask | None,
        detection: TaskDetection | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        plan = spec.verification.plan
        self._name = spec.name
        policy = None
        engine = Engine(spec.name, plan, spec.tuning, spec.open_workspace())
        self._engine = engine
        if task:
            task.prepare(engine)
        if isinstance(task, TextTask):
            policy = task.policy(engine, spec.options.max_batch_tokens)
        graph = plan.signature
        self._graph = graph
        self._guards = plan.guards
        self._max_memory_bytes = spec.tuning.max_memory_bytes
        optional = [spec.name for spec in graph.optional_inputs]
        shared_rows = task.shared_rows if task else 1
        if shared_rows > 1:
            message = (
                "model %r runs up to %d waiting images together, as that is faster"
            )
            logger.info(message, spec.name, shared_rows)
        self._policy = RowBatching(engine.max_batch_size or shared_rows, optional)
        self._scheduler = Scheduler(
            engine.runner, self._policy, spec.tuning.cpus, loop, engine.wide
        )
        self._has_text = any(
            spec.datatype == "BYTES" for spec in graph.all_inputs + graph.outputs
        )
        runner = engine.runner
        self._threads = WorkerThreads(
            runner.instances * runner.instance_threads,
            counts_as_runs=isinstance(task, CustomTask),
        )
        self._task = task and TaskRunner(
            task,
            policy,
            self._scheduler,
            self._run_graph,
            self._threads,
            runner.instances * shared_rows,
        )
        labels, graph_labels = self._assign_labels(task, spec.labels)
        self.info = ModelInfo(
            ModelKind.PIPELINE if task else ModelKind.GRAPH,
            task.signature if task else graph,
            graph,
            runner.placement,
            runner.instances,
            engine.max_batch_size,
            spec.describe(task) if task else None,
            detection,
            labels=labels,
            graph_labels=graph_labels,
        )

    def _assign_labels(
        self, task: GraphTask | None, from_file: Labels
    ) -> tuple[dict[str, Labels], dict[str, Labels]]:
        from_graph = self._engine.plan.labels
        raw = labels_by_output(self._graph, from_file, from_graph)
        served = raw
        if isinstance(task, CustomTask):
            served = labels_by_output(task.signature, from_file, from_graph)
        elif task:
            # A built-in task's outputs are not scores in the order of the classes.
            served = {}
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
        if self._task and not request.raw:
            if isinstance(body := request.body, TokenizeRequest):
                task = self._task.task
                placement = self.info.placement
                return tokenize(task, body, request.deadline, self._threads, placement)
            if not request.body:
                self.info.signature.check(request.inputs, self._name)
            return self._task.run(request)
        if not request.inputs and self._task and self.info.is_for_graph(()):
            # `generate` takes a misspelt input for a parameter, and then the request
            # has no inputs.
            raise InvalidRequest(
                f"model {self._name!r}: expected inputs "
                f"{listed(sorted(self.info.signature.input_names))}, or those of its "
                f"graph, {listed(spec.name for spec in self._graph.inputs)}"
            )
        self._graph.check(request.inputs, self._name)
        return self._run_graph(request.id, request.inputs, request.deadline)

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResult, None]:
        if request.raw or not (self._task and self._task.task.streams_items):
            return super().stream(request)
        self.info.signature.check(request.inputs, self._name)
        return self._task.stream(request)

    def fall_back(self, reason: str) -> None:
        self._engine.runner.fall_back(reason)

    def statistics(self) -> Statistics:
        return self._scheduler.statistics()

    def shut_down(self) -> None:
        """Waits for the runs that have begun, as those cannot be interrupted."""
        self._threads.close()
        self._scheduler.close()
        self._engine.close()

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
            next_piece_rows = functools.partial(self._rows_per_piece, key, row_bytes)
            if rows > next_piece_rows():
                return self._run_in_pieces(
                    identifier, inputs, deadline, next_piece_rows
                )
        return self._scheduler.run(identifier, inputs, deadline)

    def _rows_per_piece(self, key: Hashable, row_bytes: float) -> int:
        """Returns `max_batch_size`, or else a power of two, as each new shape costs
        time.
        """
        if max_rows := self._engine.max_batch_size:
            return max_rows
        seconds = self._scheduler.estimate(key)
        seconds = seconds or self._engine.plan.seconds_per_byte * row_bytes
        return 1 << max(int(_PIECE_SECONDS / max(seconds, 1e-9)).bit_length() - 1, 0)

    async def _run_in_pieces(
        self, identifier: str, inputs: Tensors, deadline: float, rows: Callable[[], int]
    ) -> InferResult:
        run = functools.partial(self._scheduler.run, identifier)
        instances = self.info.instances
        max_bytes = self._max_memory_bytes
        try:
            return await run_in_pieces(
                inputs, run, rows, instances, deadline, max_bytes
            )
        except UnevenPieces:
            return await run(inputs, deadline)
