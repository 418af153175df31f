"""Writes a pulled model's folder, which appears all at once."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...core.errors import LoadError, install_advice
from ..output import require_new_folder
from .drafts import draft_in


def pull(
    name: str, output: Path, revision: str | None, graph_files: Sequence[str]
) -> None:
    require_new_folder(output)
    files = fetch(name, revision, graph_files)
    try:
        with draft_in(output.parent) as draft:
            for name_in_folder, file in files.items():
                target = draft / name_in_folder
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
            draft.rename(output)
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error}") from None


def fetch(
    name: str, revision: str | None = None, graph_files: Sequence[str] = ()
) -> Mapping[str, Path]:
    """Calls `download`, which needs an extra that the other commands do without."""
    try:
        from .download import download
    except ImportError as error:
        raise LoadError(
            f"a model from the hub needs {error.name}: {install_advice('text')}"
        ) from None
    return download(name, revision, graph_files)
