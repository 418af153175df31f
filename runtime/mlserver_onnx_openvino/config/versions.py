"""Version folders: which names count as one, and their order."""

import re
from pathlib import Path

_VERSION = re.compile(r"v?\d[\w.+-]*", re.IGNORECASE)
_NUMBERS = re.compile(r"v?\d+([._-]\d+)*([.-]?(rc|alpha|beta|dev)\d*)?", re.IGNORECASE)
_SCRATCH = (".tmp", ".partial", ".part", ".bak", ".old", "~")
_BACKUP = re.compile(
    r"v?\d([\w.+-]*[ ._+-]+|[\d.]*)"
    r"(backup|bak|bkp|copy|old|orig(inal)?|prev(ious)?|saved?|te?mp|broken|disabled)"
    r"([\d ._+-][\w .+-]*)?",
    re.IGNORECASE,
)
# sentence-transformers keeps each step of a model in a folder such as `1_Pooling`.
_MODULE = re.compile(r"\d_(Transformer|Pooling|Dense|Normalize|LayerNorm|Dropout)")


def is_version(name: str, *, among_models: bool = False) -> bool:
    """Returns whether a folder's name is a version's.

    In a folder that may also hold models (`among_models`), only plain numbers count,
    so that `3d-unet` is taken for a model.
    """
    pattern = _NUMBERS if among_models else _VERSION
    return bool(pattern.fullmatch(name)) and not (is_backup(name) or is_module(name))


def is_scratch(name: str) -> bool:
    """Returns whether the name marks a hidden file, an unfinished copy or a backup."""
    return name.startswith(".") or name.endswith(_SCRATCH)


def is_backup(folder: str) -> bool:
    """Returns whether a folder is scratch or a version's copy, as `1_backup` is."""
    return is_scratch(folder) or bool(_BACKUP.fullmatch(folder))


def is_module(folder: str) -> bool:
    return bool(_MODULE.fullmatch(folder))


def is_plain_number(name: str) -> bool:
    """Returns whether Triton would take a folder of this name for a version."""
    return bool(re.fullmatch(r"0|[1-9][0-9]*", name))


def version_folders(
    folder: Path, *, among_models: bool = False, plain_numbers: bool = False
) -> list[Path]:
    """Returns the children of `folder` that are named like a version, newest first."""
    folders = [
        child
        for child in folder.iterdir()
        if is_version(child.name, among_models=among_models)
        and (is_plain_number(child.name) or not plain_numbers)
        and child.is_dir()
    ]
    return sorted(folders, key=lambda child: version_key(child.name), reverse=True)


def version_key(version: str | None) -> tuple[list[tuple[int, int, str]], str]:
    """Sorts `9` before `10`, `v0.9` before `v0.10`, and `1-rc1` or `1_x` before `1`."""
    word, end, post, number, unversioned = range(5)
    if not version:
        return [(unversioned, 0, "")], ""  # MLServer prefers it to any version.
    parts = []
    for part in re.findall(r"\d+|[^\W\d_]+", re.sub(r"^v(?=\d)", "", version.lower())):
        if part.isdecimal():
            parts.append((number, int(part), ""))
        else:
            parts.append((post if part == "post" else word, 0, part))
    return [*parts, (end, 0, "")], version
