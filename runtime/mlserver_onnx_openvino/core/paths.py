"""Keeps the server's file system from callers: its paths, and files outside a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .errors import LoadError

_ABSOLUTE_PATH = re.compile(r"(?<![\w./:-])(/[^\s/'\"]+)(?:/[^\s/'\"]+)*/(?=[^\s/'\"])")


def real(path: Path) -> Path:
    """Resolves links. Unlike `Path.resolve`, it does not raise for a link to itself."""
    return Path(os.path.realpath(path))


def without_paths(text: str, folders: Sequence[Path] = ()) -> str:
    """Removes the server's paths from a text that a caller will see.

    A path within one of the folders becomes relative to it. Any other path keeps only
    its last part.
    """
    for folder in folders:
        for spelling in dict.fromkeys(map(str, (folder.absolute(), real(folder)))):
            start = rf"(?<![\w./-]){re.escape(spelling)}"
            text = re.sub(rf"{start}/", "", text)
            text = re.sub(rf"{start}(?![\w-]|\.\w)", "the model's folder", text)
    # The names of a graph's nodes look like paths too, but lead nowhere.
    return _ABSOLUTE_PATH.sub(
        lambda match: "" if os.path.lexists(match[1]) else match[0], text
    )


def within(folder: Path, name: str, what: str) -> Path:
    """Returns the path of a file that another file names, if it stays in the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{what} {name!r} lies outside the model's folder")
    return folder / name


def refuse_outside_link(file: Path, folders: Sequence[Path], owner: Path) -> None:
    """Refuses a link to a file outside the model, as its content would reach callers.

    The target may lie in one of the model's folders. It may also lie beside the target
    of `owner`, as it does in Hugging Face's cache.
    """
    target = real(file)
    owner_folder = real(owner).parent
    if not (
        any(target.is_relative_to(real(folder)) for folder in folders)
        or target.parent == owner_folder
        or target == owner_folder / os.path.relpath(file, owner.parent)
    ):
        raise LoadError(
            f"{file} is a link that leads outside the model's folder: put a copy of "
            "the file in its place"
        )
