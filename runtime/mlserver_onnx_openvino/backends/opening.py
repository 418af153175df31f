"""Turns a `ModelSpec` into a model that serves in this process."""

import asyncio
import logging

from ..core.errors import LoadError
from ..core.logs import logger, printable
from ..core.messages import TaskInfo
from ..core.paths import without_paths
from ..core.resources import shortage_in
from ..core.threads import run_detached
from ..tasks.base import GeneratorTask, GraphTask, Task, TaskModel
from ..tasks.registry import TASKS, load_task
from .generation import GenerationBackend
from .local import LocalBackend
from .spec import InProcessBackend, ModelSpec


async def open_here(
    spec: ModelSpec, waits_for_imports: bool = True
) -> InProcessBackend:
    """`import_pipeline` explains the flag."""
    loop = asyncio.get_running_loop()

    def open_all() -> InProcessBackend:
        task, info = open_task(spec, waits_for_imports)
        if isinstance(task, GeneratorTask):
            return GenerationBackend(spec, task, info, loop)
        assert task is None or isinstance(task, GraphTask)
        return LocalBackend(spec, task, info, loop)

    return await run_detached(open_all, discard=lambda backend: backend.shut_down())


def open_task(
    spec: ModelSpec, waits_for_imports: bool = True
) -> tuple[Task | None, TaskInfo | None]:
    """This blocks. A task that was only detected fails no graph that can be served."""
    verification = spec.verification
    folders = spec.files.folders
    if (chosen := verification.task) is None:
        return None, None
    name = chosen.name
    problem = chosen.problem
    is_optional = chosen.is_detected and not verification.generation
    kinds = [TASKS[name]] if name in TASKS else TASKS.values()
    names = frozenset(spec.name for kind in kinds for spec in kind.inputs)
    claimed = names if is_optional else None
    model = TaskModel(
        spec.name, folders, verification.plan, verification.generation, is_optional
    )
    try:
        if not problem:
            task = load_task(name, chosen.options, model, waits_for_imports)
            return task, TaskInfo(
                name,
                task.max_length,
                task.parameter_names,
                claimed,
                has_variable_results=task.has_variable_results,
            )
    except LoadError as error:
        if not is_optional or shortage_in(problem := str(error)):
            raise
    problem = printable(
        f"model {spec.name!r} serves only its graph, not {name}: {problem}"
    )
    # For a task that we lack, there is nothing to mend.
    logger.log(logging.WARNING if name in TASKS else logging.INFO, "%s", problem)
    problem = without_paths(problem, folders[::-1])
    return None, TaskInfo(name, claimed_inputs=claimed, problem=problem)
