"""A copy of the files beside a model, from which its pipeline can load again.

A model's process may have to be restarted long after its folder has changed. It must
then get the tokenizer and the Python that went with the verified graph.
"""

import contextlib
import itertools
import os
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..config.files import ModelFiles, onnx_files
from ..config.versions import is_backup, is_scratch, is_version
from ..core.stamps import Stamp, stamp_of

_ARCHIVE = "files.zip"
_TREE = "files"
# The smallest files are copied first. The rest are usually weights for other
# frameworks, and can be restored only while they are unchanged.
_MAX_BYTES = 64 << 20
_MAX_FILES = 5000
# Folders that hold one of these are other models, or Python environments.
_FOREIGN = ("model-settings.json", "pyvenv.cfg", "conda-meta")


class Snapshot:
    """Copies the files when it is made, and restores them later. Both block."""

    def __init__(self, files: ModelFiles, workspace: Path) -> None:
        self._files = files
        self._stamps = _stamps(files)
        room = _MAX_BYTES
        with zipfile.ZipFile(
            workspace / _ARCHIVE, "w", strict_timestamps=False
        ) as archive:
            for path, stamp in sorted(self._stamps.items(), key=lambda pair: pair[1]):
                room -= stamp.size
                if room < 0:
                    break
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    archive.write(path)

    def restore(self, workspace: Path) -> ModelFiles:
        """Returns the user's own folders if they are unchanged, or else the copy."""
        now = _stamps(self._files)
        tree = workspace / _TREE
        if now == self._stamps:
            return self._files

        def moved(path: Path) -> Path:
            return tree / os.path.abspath(path).lstrip("/")

        with zipfile.ZipFile(workspace / _ARCHIVE) as archive:
            copied = set(archive.namelist())
            for path, stamp in self._stamps.items():
                target = moved(path)
                target.parent.mkdir(parents=True, exist_ok=True)
                if (name := str(target.relative_to(tree))) not in copied:
                    target.unlink(missing_ok=True)
                    if now.get(path) == stamp:
                        target.symlink_to(path)
                elif not target.exists():
                    with archive.open(name) as source, target.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
        model = self._files.model
        folders = self._files.folders
        return replace(
            self._files, model=moved(model), folders=tuple(map(moved, folders))
        )


def _stamps(files: ModelFiles) -> dict[Path, Stamp]:
    stamps = {}
    for folder in files.folders:
        for path in itertools.islice(files_below(folder), _MAX_FILES):
            with contextlib.suppress(OSError):
                stamps[path] = stamp_of(path, path.stat())
    for graph in (files.model, *files.parts):
        stamps.pop(graph, None)
    return stamps


def files_below(top: Path) -> Iterator[Path]:
    """Yields the files in a folder and its subfolders, nearest first."""
    folders = [top]
    for folder in itertools.islice(folders, _MAX_FILES):
        with contextlib.suppress(OSError):
            for child in sorted(folder.iterdir()):
                if is_scratch(child.name) or child.name == "__pycache__":
                    continue
                if child.is_file():
                    yield child
                elif child.is_dir() and not (
                    (folder == top and is_version(child.name) and onnx_files(child))
                    or is_backup(child.name)
                    or any((child / name).exists() for name in _FOREIGN)
                ):
                    folders.append(child)
