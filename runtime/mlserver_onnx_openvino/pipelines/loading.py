"""From the `pipeline` setting to an instance."""

import importlib
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.errors import LoadError, panics_as_errors
from ..core.files import ModelFiles
from .base import Pipeline

# For each: its module, its class, and the extra that installs its libraries.
_BUILT_IN = {
    "image_classification": ("image", "ImageClassification", "image"),
    "rerank": ("rerank", "Rerank", "text"),
    "text_classification": ("classification", "TextClassification", "text"),
    "text_embedding": ("embedding", "TextEmbedding", "text"),
    "text_generation": ("generation.pipeline", "TextGeneration", "text"),
    "text_to_text": ("text_to_text", "TextToText", "text"),
}
# The inputs of those that can be detected, which are known even without their extra.
INPUT_NAMES = {
    "image_classification": frozenset({"image"}),
    "rerank": frozenset({"query", "documents"}),
    "text_classification": frozenset({"text_input"}),
    "text_embedding": frozenset({"text_input"}),
    "text_generation": frozenset({"text_input"}),
}
_import_lock = threading.Lock()
_IMPORT_PATIENCE_SECONDS = 5


class ImportBusy(LoadError):
    """Users' modules are imported one at a time, and another model's may be stuck."""


def load_pipeline(
    setting: Mapping[str, Any], files: ModelFiles, waits_for_imports: bool = True
) -> Pipeline:
    """Without `waits_for_imports`, this raises `ImportBusy` after a few seconds."""
    options = dict(setting)
    name = options.pop("type")
    with as_load_error(name):
        if name in _BUILT_IN:
            kind = _built_in(name)
        else:
            patience = -1 if waits_for_imports else _IMPORT_PATIENCE_SECONDS
            if not _import_lock.acquire(timeout=patience):
                raise ImportBusy("another model's pipeline is still being imported")
            try:
                kind = _users(name, files)
            finally:
                _import_lock.release()
        pipeline = kind(**options)
    pipeline.options = getattr(pipeline, "options", options)
    return pipeline


@contextmanager
def as_load_error(pipeline: str) -> Iterator[None]:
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


def _built_in(name: str) -> type[Pipeline]:
    module, class_name, extra = _BUILT_IN[name]
    try:
        kind: type[Pipeline] = getattr(
            importlib.import_module(f".{module}", __package__), class_name
        )
    except ImportError as error:
        raise LoadError(
            f"pipeline {name} needs {error.name}: "
            f"install mlserver-onnx-openvino[{extra}]"
        ) from None
    return kind


def _users(name: str, files: ModelFiles) -> type[Pipeline]:
    module, _, class_name = name.rpartition(".")
    if not module:
        raise LoadError(
            f"pipeline.type: expected {', '.join(_BUILT_IN)} or module.Class, "
            f"got {name!r}"
        )
    top = module.partition(".")[0]
    folder = next((folder for folder in files.folders if _holds(folder, top)), None)
    if folder is None:
        raise LoadError(f"pipeline {name}: {top}.py is not in {files.folders[0]}")
    kind = getattr(_import_privately(module, folder), class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, Pipeline)):
        raise LoadError(
            f"pipeline {name}: {module} has no Pipeline subclass {class_name}"
        )
    return kind


def _holds(folder: Path, top: str) -> bool:
    return (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()


def _import_privately(module: str, folder: Path) -> ModuleType:
    """Import a fresh copy, and keep the folder's modules out of `sys.modules`.

    Another model or version may have a module of the same name. The caller holds
    `_import_lock`.
    """

    def pop_modules(names: set[str]) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in names}

    top = module.partition(".")[0]
    shadowed = pop_modules(
        {name for name in list(sys.modules) if name.partition(".")[0] == top}
    )
    before, bytecode = set(sys.modules), sys.dont_write_bytecode
    # Cached bytecode would hide an edit made within the same second.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = bytecode
        added = set(sys.modules) - before
        pop_modules({name for name in added if _holds(folder, name.partition(".")[0])})
        sys.modules.update(shadowed)
