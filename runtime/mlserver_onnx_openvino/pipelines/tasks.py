"""Gives a model its pipeline: that of its settings, or the one its files call for."""

from ..core.errors import LoadError
from ..core.files import ModelFiles
from ..core.logs import logger, printable
from ..core.messages import Task
from ..core.settings import ModelOptions
from ..engine.plan import ExecutionPlan
from .hub.detection import detect_task
from .loading import INPUT_NAMES, load_pipeline
from .runner import PipelineRunner


def open_pipeline(
    model: str,
    options: ModelOptions,
    plan: ExecutionPlan,
    files: ModelFiles,
    waits_for_imports: bool = True,
) -> tuple[PipelineRunner | None, Task | None]:
    """This blocks. A task that was only detected never fails the load."""
    if setting := options.pipeline:
        steps = load_pipeline(setting, files, waits_for_imports)
        runner = PipelineRunner(steps, model, plan, files)
        return runner, Task(setting["type"], runner.max_length)
    if (name := detect_task(files.folders, plan.signature)) is None:
        return None, None
    try:
        runner = PipelineRunner(
            load_pipeline({"type": name}, files), model, plan, files
        )
    except LoadError as error:
        problem = printable(
            f"model {model!r} serves only its graph, not {name}: {error}"
        )
        logger.warning("%s", problem)
        return None, Task(name, None, INPUT_NAMES[name], problem)
    return runner, Task(name, runner.max_length, INPUT_NAMES[name])
