"""Writes a pulled model's folder, which appears all at once."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...core.errors import LoadError
from ..output import require_new_folder


def pull(name: str, output: Path, revision: str | None, wanted: Sequence[str]) -> None:
    require_new_folder(output)
    files = fetch(name, revision, wanted)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # A server does not look into a hidden folder.
        with tempfile.TemporaryDirectory(prefix=".pull-", dir=output.parent) as outer:
            for own, file in files.items():
                (target := Path(outer, "draft", own)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(file, target)
            Path(outer, "draft").rename(output)
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error}") from None


def fetch(
    name: str, revision: str | None = None, wanted: Sequence[str] = ()
) -> Mapping[str, Path]:
    """As `download`, which needs an extra that the other commands do without."""
    try:
        from .download import download
    except ImportError as error:
        raise LoadError(
            f"a model from the hub needs {error.name}: "
            "install mlserver-onnx-openvino[text]"
        ) from None
    return download(name, revision, wanted)
