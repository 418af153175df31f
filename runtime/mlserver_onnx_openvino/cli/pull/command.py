"""Writes a pulled model's folder, which appears all at once."""

import shutil
from pathlib import Path

from ...core.errors import LoadError, install_advice
from ...core.progress import progress
from ..output import require_new_folder
from .drafts import draft_in, publish
from .source import Files, PullRequest


def pull(request: PullRequest, output: Path) -> None:
    require_new_folder(output)
    files = fetch(request)
    try:
        with draft_in(output.parent) as draft, progress(f"writing {output}"):
            for name_in_folder, file in files.items():
                target = draft / name_in_folder
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
            publish(draft, output)
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error}") from None


def fetch(request: PullRequest) -> Files:
    """Calls `download`, which needs an extra that the other commands do without."""
    try:
        from .download import download
    except ImportError as error:
        raise LoadError(
            f"a model to download or to convert needs {error.name}: "
            f"{install_advice('text')}"
        ) from None
    return download(request)
