"""What a model's settings and files say of its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backends.spec import TaskSpec
from ..config.files import ModelFiles
from ..config.hub import genai
from ..config.hub.folder import find
from ..config.hub.generation_config import FILE as GENERATION_FILE
from ..config.hub.other_kinds import other_kind
from ..config.hub.piper import is_voice, voice_files
from ..config.hub.processors import FILE as PROCESSOR_FILE
from ..config.settings import Options, parse_options
from ..core.tensors import Signature, listed
from ..tasks.detection import ModelMetadata
from ..tasks.registry import TASKS
from ..verification.request import VerifyRequest

# This type of pipeline serves the graph alone, whatever files lie beside it.
NO_TASK = "none"


@dataclass(frozen=True)
class Inspection:
    """What `inspection.inspect` is given."""

    request: VerifyRequest
    folders: Sequence[Path] = ()
    # The `pipeline` setting.
    pipeline: Mapping[str, Any] | None = None


def may_have_task(pipeline: Mapping[str, Any] | None, files: ModelFiles) -> bool:
    """Predicts whether a model has a task, before its graph has been read."""
    if pipeline:
        return bool(pipeline["type"] != NO_TASK)
    folders = files.folders
    return bool(files.parts or voice_files(folders)) or has_hub_files(folders)


def has_user_code(pipeline: Mapping[str, Any] | None) -> bool:
    return pipeline is not None and "." in pipeline["type"]


def has_hub_files(folders: Sequence[Path]) -> bool:
    names = ("config.json", "modules.json", PROCESSOR_FILE, GENERATION_FILE, genai.FILE)
    return find(folders, *names) is not None


def chosen_task(pipeline: Mapping[str, Any]) -> TaskSpec | None:
    options = dict(pipeline)
    if (name := options.pop("type")) != NO_TASK:
        return TaskSpec(name, options)
    parse_options(Options, options, "pipeline")
    return None


def detected_task(folders: Sequence[Path], graph: Signature) -> TaskSpec | None:
    """Returns the first task in the registry that claims the model.

    It may still fail to load.
    """
    if not (has_hub_files(folders) or is_voice(graph.input_names)):
        return None
    metadata = ModelMetadata.read(folders, graph)
    names = (name for name, task in TASKS.items() if task.detect(metadata))
    if name := next(names, None):
        return TaskSpec(name, is_detected=True)
    if kind := other_kind(metadata.config, graph.input_names):
        tensors = listed(sorted(graph.input_names))
        lacking = f"this runtime has no such task. Send the tensors {tensors}"
        return TaskSpec(kind, is_detected=True, problem=lacking)
    return None
