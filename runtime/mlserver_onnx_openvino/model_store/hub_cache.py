"""Hugging Face's cache, which keeps a model in `models--OWNER--NAME/snapshots/HASH`."""

import contextlib
from pathlib import Path


def is_snapshot(folder: Path) -> bool:
    cache = folder.parent
    return cache.name == "snapshots" and cache.parent.name.startswith("models--")


def model_name(home: Path) -> str:
    """Returns the folder's name or, for a snapshot, that of the model on the hub."""
    return home.parents[1].name.rpartition("--")[2] if is_snapshot(home) else home.name


def is_outdated(folder: Path) -> bool:
    """Returns whether it is a snapshot, and the hub's main branch is another that is
    there.
    """
    with contextlib.suppress(OSError, ValueError):
        if is_snapshot(folder):
            current = (folder.parents[1] / "refs/main").read_text().strip()
            return current != folder.name and folder.with_name(current).is_dir()
    return False
