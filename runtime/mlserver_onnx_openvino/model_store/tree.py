"""The folders below a root, and the ONNX files in them."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..config.versions import is_backup
from ..core.paths import real
from ..core.resources import shortage_in

_SKIPPED = ("__pycache__", "node_modules", "site-packages", "lost+found")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


@dataclass(frozen=True)
class Folder:
    path: Path
    # The names of all that it holds.
    names: frozenset[str]
    onnx_files: tuple[Path, ...]
    # The backup or the unfinished copy that it is, or is in.
    scratch: Path | None


def walk(root: Path) -> list[Folder]:
    """Lists each folder once, outer ones first, except hidden ones and environments."""
    folders = []
    seen = set[Path]()
    pending: list[tuple[Path, Path | None]] = [(root, None)]
    for path, scratch in pending:
        try:
            with os.scandir(path) as listing:
                children = sorted(listing, key=lambda c: (c.is_symlink(), c.name))
        except OSError as error:
            if shortage_in(str(error)):
                raise  # The folder is not empty, and its model has to stay.
            folders.append(Folder(path, frozenset(), (), scratch))
            continue
        names = frozenset(child.name for child in children)
        if (target := real(path)) in seen or (folders and names & _ENVIRONMENT_MARKS):
            continue
        if not scratch:
            seen.add(target)
        elif path.is_symlink():
            continue  # It may lead to a folder that is no backup, or to itself.
        files = []
        for child in children:
            if child.name.startswith(".") or child.name in _SKIPPED:
                continue
            inner = Path(child.path)
            if os.path.isdir(child):
                pending.append(
                    (inner, scratch or (inner if is_backup(child.name) else None))
                )
            elif inner.suffix.lower() == ".onnx":
                files.append(inner)
        folders.append(Folder(path, names, tuple(files), scratch))
    return folders
