"""Lists the built-in tasks, and loads the task that a `pipeline` setting names."""

import importlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..config.hub.model_config import Config
from ..config.settings import parse_options
from ..core.errors import LoadError, install_advice, panics_as_errors
from ..generation.layout import FeatureInput
from .base import GeneratorTask, Task, TaskModel
from .custom.importing import import_pipeline
from .custom.task import CustomTask

# Each is a module of this package that has a `TASK`. Detection asks them in this order.
_MODULES = (
    "image_classification",
    "image_embedding",
    "object_detection",
    "speech_recognition",
    "text_to_speech",
    "text_generation",
    "rerank",
    "zero_shot_classification",
    "text_classification",
    "token_classification",
    "question_answering",
    "text_embedding",
    "text_to_text",
)
TASKS: dict[str, type[Task]] = {
    name: importlib.import_module(f".{name}", __package__).TASK for name in _MODULES
}


GENERATORS = {n: kind for n, kind in TASKS.items() if issubclass(kind, GeneratorTask)}


def generator_for(
    config: Config, folders: Sequence[Path]
) -> tuple[str, FeatureInput | None]:
    """The task of a model that generates, and the features that its encoder reads."""
    for name, task in GENERATORS.items():
        if features := task.describe_encoder(config, folders):
            return name, features
    return "text_generation", None


def load_task(
    name: str,
    options: Mapping[str, Any],
    model: TaskModel,
    waits_for_imports: bool = True,
) -> Task:
    """Loads a task, which blocks. `import_pipeline` explains `waits_for_imports`."""
    if "." in name:
        with _as_load_error(name):
            pipeline = import_pipeline(name, model.folders, waits_for_imports)(
                **options
            )
            pipeline.options = getattr(pipeline, "options", dict(options))
            return CustomTask(pipeline, model)
    if (task_type := TASKS.get(name)) is None:
        raise LoadError(
            f"pipeline.type: expected {', '.join(sorted(TASKS))}, none or "
            f"module.Class, got {name!r}"
        )
    with _as_load_error(name):
        try:
            return task_type(
                parse_options(task_type.options_type, options, "pipeline"), model
            )
        except ModuleNotFoundError as error:
            raise LoadError(
                f"pipeline {name} needs {error.name}: {install_advice(task_type.extra)}"
            ) from None


@contextmanager
def _as_load_error(pipeline: str) -> Iterator[None]:
    """Turn whatever a pipeline raises while it loads into a load error."""
    try:
        with panics_as_errors():
            yield
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = (
            ""
            if isinstance(error, SyntaxError)
            else f" ({frame.filename}:{frame.lineno})"
        )
        raise LoadError(
            f"pipeline {pipeline}: {type(error).__name__}: {error}{place}"
        ) from None
