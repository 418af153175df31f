"""Turns a `ModelSpec` into a model that serves in this process."""

import asyncio
import logging

from ..config.model_info import ModelKind, TaskDetection
from ..core.errors import LoadError
from ..core.logs import logger, printable
from ..core.paths import without_paths
from ..core.resources import shortage_in
from ..core.tensors import listed
from ..core.threads import run_detached
from ..tasks.base import GeneratorTask, GraphTask, Task, TaskModel
from ..tasks.registry import TASKS, load_task
from .generation import GenerationBackend
from .local import LocalBackend
from .spec import InProcessBackend, ModelSpec


async def open_here(
    spec: ModelSpec, waits_for_imports: bool = True
) -> InProcessBackend:
    """`import_pipeline` explains `waits_for_imports`."""
    loop = asyncio.get_running_loop()

    def open_backend() -> InProcessBackend:
        task, detection = open_task(spec, waits_for_imports)
        if isinstance(task, GeneratorTask):
            return GenerationBackend(spec, task, loop)
        assert task is None or isinstance(task, GraphTask)
        return LocalBackend(spec, task, detection, loop)

    return await run_detached(open_backend, discard=lambda backend: backend.shut_down())


def open_task(
    spec: ModelSpec, waits_for_imports: bool = True
) -> tuple[Task | None, TaskDetection | None]:
    """Loads the model's task. This blocks.

    If a task that was only detected cannot be loaded, the graph is served without it,
    unless the settings have options for that task.
    """
    verification = spec.verification
    task_spec = verification.task
    extra_options = spec.options.detected_task_options
    if task_spec is None:
        if extra_options:
            raise LoadError(
                f"pipeline: {listed(extra_options)} cannot apply, as the model's files "
                'name no task. Remove them, or add a "type"'
            )
        return None, None
    name = task_spec.name
    folders = spec.files.folders
    is_optional = task_spec.is_detected and verification.kind is not ModelKind.GENERATOR
    model = TaskModel(
        spec.name,
        folders,
        verification.plan,
        verification.generation,
        is_optional,
        spec.files.model.name,
    )
    if not is_optional:
        options = {**task_spec.options, **extra_options}
        return load_task(name, options, model, waits_for_imports), None

    # For a task that we lack, a request for any of our tasks gets the explanation.
    task_types = [TASKS[name]] if name in TASKS else TASKS.values()
    inputs = frozenset(tensor.name for each in task_types for tensor in each.inputs)
    problem = task_spec.problem
    if not problem:
        try:
            return load_task(name, extra_options, model), TaskDetection(name, inputs)
        except LoadError as error:
            problem = str(error)
            if shortage_in(problem):
                raise
    if extra_options:
        raise LoadError(problem)
    problem = printable(
        f"model {spec.name!r} serves only its graph, not {name}: {problem}"
    )
    # If we lack the task, the user has nothing to fix.
    logger.log(logging.WARNING if name in TASKS else logging.INFO, "%s", problem)
    return None, TaskDetection(name, inputs, without_paths(problem, folders[::-1]))
