"""A model that is loaded in this process."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from ..core import strings
from ..core.files import ModelFiles
from ..core.labels import Labels, labels_by_output, read_labels, width_of
from ..core.logs import logger
from ..core.messages import Backend, InferRequest, InferResult, ModelInfo
from ..core.settings import ModelOptions
from ..core.tensors import Tensors
from ..engine.engine import Engine
from ..engine.tuning import tune
from ..pipelines.loading import load_pipeline
from ..pipelines.runner import PipelineRunner
from ..scheduling.policy import RowBatching
from ..scheduling.scheduler import Scheduler
from ..verification.launcher import open_engine
from .threads import WorkerThreads

# At most two loads run at a time, as each starts a process with two copies of a model.
_loaders = ThreadPoolExecutor(2, thread_name_prefix="load")


class LocalBackend(Backend):
    """Checks a request, preprocesses it, has it scheduled, and postprocesses it."""

    @classmethod
    async def load(
        cls,
        name: str,
        files: ModelFiles,
        options: ModelOptions,
        *,
        cpus: int,
        max_batch_size: int,
        on_depth: Callable[[int], None],
    ) -> "LocalBackend":
        """`on_depth` is told of each change in the number of waiting requests."""

        def open_all() -> tuple[Engine, PipelineRunner | None, Labels]:
            tuning = tune(options, cpus, max_batch_size)
            steps = load_pipeline(options.pipeline, files) if options.pipeline else None
            engine = open_engine(name, files.model, tuning)
            try:
                graph = engine.plan.signature
                pipeline = PipelineRunner(steps, name, graph, files) if steps else None
                return engine, pipeline, read_labels(files.folders)
            except BaseException:
                engine.close()
                raise

        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        engine, pipeline, labels = await loop.run_in_executor(
            _loaders, context.run, open_all
        )
        optional = [spec.name for spec in engine.plan.signature.optional_inputs]
        policy = RowBatching(engine.max_batch_size, optional)
        scheduler = Scheduler(engine.runner, policy, cpus, on_depth)
        return cls(name, engine, scheduler, pipeline, labels)

    def __init__(
        self,
        name: str,
        engine: Engine,
        scheduler: Scheduler,
        pipeline: PipelineRunner | None,
        labels: Labels,
    ) -> None:
        self._name, self._engine = name, engine
        self._scheduler, self._pipeline = scheduler, pipeline
        self._graph = graph = engine.plan.signature
        has_text = any(s.datatype == "BYTES" for s in graph.all_inputs + graph.outputs)
        self._run_graph = self._run_on_text if has_text else scheduler.run
        runner = engine.runner
        self._threads = WorkerThreads(runner.instances * runner.instance_threads)
        self.info = ModelInfo(
            pipeline.signature if pipeline else graph,
            graph,
            runner.placement,
            self._assign_labels(labels),
            runner.instances,
        )
        logger.info(
            "model %r runs on %s in %d instance(s) of %d thread(s), "
            "in batches of up to %d",
            name,
            runner.placement.provider,
            runner.instances,
            runner.instance_threads,
            engine.max_batch_size,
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
        self._graph.check(request.inputs, self._name)
        return self._run_graph(request.id, request.inputs, request.deadline)

    async def _run_pipeline(
        self, pipeline: PipelineRunner, request: InferRequest
    ) -> InferResult:
        pipeline.signature.check(request.inputs, self._name)
        inputs = await self._threads.start_by(
            request.deadline, pipeline.preprocess, request.inputs, request.parameters
        )
        result = await self._run_graph(request.id, inputs, request.deadline)
        result.outputs = await self._threads.run(
            pipeline.postprocess, result.outputs, inputs, request.parameters
        )
        return result

    async def _run_on_text(
        self, identifier: str, inputs: Tensors, deadline: float
    ) -> InferResult:
        inputs = await self._threads.run(strings.to_text, inputs, self._name)
        result = await self._scheduler.run(identifier, inputs, deadline)
        result.outputs = await self._threads.run(strings.to_bytes, result.outputs)
        return result

    async def close(self) -> None:
        await asyncio.to_thread(self._scheduler.close)
        self._threads.close()
        await asyncio.to_thread(self._engine.close)
