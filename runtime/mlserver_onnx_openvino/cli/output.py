"""The check on `--output` for the commands that write a folder."""

import os
from pathlib import Path

from ..core.errors import LoadError


def require_new_folder(path: Path) -> None:
    """Raise `LoadError` unless `path` is free, or is an empty folder."""
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise LoadError(f"--output: {path} exists already. Name a new folder")
