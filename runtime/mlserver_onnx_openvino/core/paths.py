"""Keeps the server's file system from callers: its paths, and files outside a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .errors import LoadError

_ABSOLUTE_PATH = re.compile(r"(?<![\w./:-])(/[^\s/'\"]+)(?:/[^\s/'\"]+)*/(?=[^\s/'\"])")


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise for a link that leads to itself."""
    return Path(os.path.realpath(path))


def without_paths(text: str, folders: Sequence[Path] = ()) -> str:
    """The text, with paths from the first of the folders that holds them.

    Any other path keeps only its last part.
    """
    for folder in folders:
        for form in dict.fromkeys(map(str, (folder.absolute(), real(folder)))):
            start = rf"(?<![\w./-]){re.escape(form)}"
            text = re.sub(rf"{start}/", "", text)
            text = re.sub(rf"{start}(?![\w-]|\.\w)", "the model's folder", text)
    # The names of a graph's nodes look like paths too, but lead nowhere.
    return _ABSOLUTE_PATH.sub(
        lambda found: "" if os.path.lexists(found[1]) else found[0], text
    )


def within(folder: Path, name: str, what: str) -> Path:
    """The path of a file that another one names. It may not lead out of the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{what} {name!r} lies outside the model's folder")
    return folder / name


def refuse_outside_link(file: Path, folders: Sequence[Path], owner: Path) -> None:
    """For a file whose content reaches callers, whatever that is.

    It may lie in one of the model's folders, or with the file that `owner` is a link
    to, as in Hugging Face's cache.
    """
    target = real(file)
    beside = real(owner).parent
    if not (
        any(target.is_relative_to(real(folder)) for folder in folders)
        or target.parent == beside
        or target == beside / os.path.relpath(file, owner.parent)
    ):
        raise LoadError(
            f"{file} is a link that leads outside the model's folder: put a copy of "
            "the file in its place"
        )
