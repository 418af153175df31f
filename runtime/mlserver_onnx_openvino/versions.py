"""Version folders: which names count as one, and their order."""

import re
from pathlib import Path

_VERSION = re.compile(r"v?\d[\w.+-]*", re.IGNORECASE)
_SCRATCH = (".tmp", ".partial", ".bak", ".old")
_PRERELEASE = re.compile(r"a|b|rc|alpha|beta|dev|pre")


def version_folders(folder: Path) -> list[Path]:
    """The children of `folder` that are named like a version, newest first."""
    found = [
        child
        for child in folder.iterdir()
        if _VERSION.fullmatch(child.name)
        and not child.name.endswith(_SCRATCH)
        and child.is_dir()
    ]
    return sorted(found, key=lambda child: version_key(child.name), reverse=True)


def version_key(version: str | None) -> tuple[list[tuple[int, int, str]], str]:
    """Sorts `9` before `10`, `v0.9` before `v0.10`, and `1.0-rc1` before `1.0`."""
    prerelease, end, word, number, unversioned = range(5)
    if not version:
        return [(unversioned, 0, "")], ""  # MLServer prefers it to any version.
    parts = []
    for part in re.findall(r"\d+|[^\W\d_]+", re.sub(r"^v(?=\d)", "", version.lower())):
        if part.isdecimal():
            parts.append((number, int(part), ""))
        else:
            parts.append((prerelease if _PRERELEASE.fullmatch(part) else word, 0, part))
    return [*parts, (end, 0, "")], version
