"""Gives a model its pipeline: that of its settings, or the one its files call for."""

from dataclasses import replace
from importlib.util import find_spec

from ..core.errors import LoadError
from ..core.files import ModelFiles
from ..core.logs import logger, printable
from ..core.messages import Task
from ..core.paths import without_paths
from ..core.resources import shortage_in
from ..core.settings import ModelOptions
from ..core.tensors import listed
from ..engine.plan import ExecutionPlan
from ..engine.tuning import Tuning
from ..verification.launcher import VerifyRequest
from .hub.config import read_config
from .hub.detection import detect_task, may_have_task
from .hub.folder import find
from .loading import INPUT_NAMES, load_pipeline
from .runner import PipelineRunner

_GENERATION = {"type": "text_generation"}


def may_have_pipeline(options: ModelOptions, files: ModelFiles) -> bool:
    return bool(options.pipeline or files.parts) or may_have_task(files.folders)


def verify_request(
    options: ModelOptions, files: ModelFiles, tuning: Tuning
) -> VerifyRequest:
    """It says whether the model is to generate text, which is verified differently."""
    request = VerifyRequest(files.model, tuning)
    chosen = (options.pipeline or {}).get("type")
    if files.parts and chosen not in (None, "text_generation"):
        raise LoadError(
            f"pipeline {chosen} needs one graph, but the folder holds "
            f"{listed(part.name for part in files.parts)}: point parameters.uri at "
            "one, or remove `pipeline` to generate text with them all"
        )
    if files.parts or chosen == "text_generation":
        request = replace(request, generation="required", parts=files.parts)
    elif chosen is None and _may_generate(files):
        request = replace(request, generation="found")
    else:
        return request
    try:
        return replace(request, positions=read_config(files.folders).positions)
    except LoadError:
        return request  # The pipeline reports the broken file.


def open_pipeline(
    model: str,
    options: ModelOptions,
    plan: ExecutionPlan,
    files: ModelFiles,
    waits_for_imports: bool = True,
) -> tuple[PipelineRunner | None, Task | None]:
    """This blocks. A task that was only detected fails no graph that can be served."""
    if setting := options.pipeline or (_GENERATION if files.parts else None):
        steps = load_pipeline(setting, files, waits_for_imports)
        runner = PipelineRunner(steps, model, plan, files)
        return runner, Task(setting["type"], runner.max_length, runner.parameters)
    has_cache = plan.generation or plan.generation_problem
    name = (
        "text_generation" if has_cache else detect_task(files.folders, plan.signature)
    )
    if name is None:
        return None, None
    try:
        steps = load_pipeline({"type": name}, files)
        runner = PipelineRunner(steps, model, plan, files, is_detected=True)
    except LoadError as error:
        if shortage_in(str(error)):
            raise
        problem = printable(
            f"model {model!r} serves only its graph, not {name}: {error}"
        )
        logger.warning("%s", problem)
        problem = without_paths(problem, files.folders[::-1])
        return None, Task(name, claimed_inputs=INPUT_NAMES[name], problem=problem)
    return runner, Task(name, runner.max_length, runner.parameters, INPUT_NAMES[name])


def _may_generate(files: ModelFiles) -> bool:
    has_libraries = all(map(find_spec, ("tokenizers", "jinja2", "sentencepiece")))
    has_files = may_have_task(files.folders) and find(
        files.folders, "tokenizer.json", "source.spm"
    )
    return has_libraries and bool(has_files)
