"""Imports a user's `Pipeline` from the model's folder."""

import importlib
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from ...core.errors import LoadError
from .pipeline import Pipeline

_import_lock = threading.Lock()
_IMPORT_PATIENCE_SECONDS = 5


class ImportBusy(LoadError):
    """Users' modules are imported one at a time, and another model's may be stuck."""


def import_pipeline(
    name: str, folders: Sequence[Path], waits_for_imports: bool
) -> type[Pipeline]:
    """Imports the class. Without `waits_for_imports`, it may raise `ImportBusy`."""
    module, _, class_name = name.rpartition(".")
    top = module.partition(".")[0]
    folder = next((folder for folder in folders if _holds(folder, top)), None)
    if folder is None:
        raise LoadError(f"pipeline {name}: {top}.py is not in {folders[0]}")
    if not _import_lock.acquire(
        timeout=-1 if waits_for_imports else _IMPORT_PATIENCE_SECONDS
    ):
        raise ImportBusy("another model's pipeline is still being imported")
    try:
        kind = getattr(_import_privately(module, folder), class_name, None)
    finally:
        _import_lock.release()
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
    before = set(sys.modules)
    bytecode = sys.dont_write_bytecode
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
