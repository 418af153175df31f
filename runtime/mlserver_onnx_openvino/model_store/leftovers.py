"""Explains each ONNX file that no model serves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..config.files import choose_files
from ..core.errors import LoadError
from ..core.paths import real
from .entries import Entry
from .tree import Folder
from .version_policy import allowed_versions


def unserved_files(
    folders: Sequence[Folder],
    models: Mapping[str, list[Entry]],
    left_out: Mapping[Path, str],
) -> Iterator[str]:
    """`left_out` has the reasons that the scan knows, for a file or all of a folder."""
    served = set[Path]()
    reasons = dict[Path, str | None](left_out)
    for name, entries in models.items():
        allowed, limit = allowed_versions(entries)
        for entry in entries:
            files = _files_of(entry)
            reason = f"the version policy of model {name!r} leaves it out"
            if entry in allowed and allowed.index(entry) < limit:
                served.update(real(file) for file in files)
                # A failed load has its own line, and another runtime its own ways.
                reason = f"model {name!r} serves {files[0]}" if files else ""
            location = entry.location
            location = (
                location.parent
                if os.path.isfile(location) and location not in reasons
                else location
            )
            reasons[location] = reasons.get(location) or reason or None
    for folder in folders:
        for file in folder.onnx_files:
            if real(file) not in served and (why := _why(file, folder, reasons)):
                yield f"{file} is not served, as {why}"


def _files_of(entry: Entry) -> tuple[Path, ...]:
    if entry.problem or not entry.is_ours:
        return ()
    try:
        return choose_files(entry.location, entry.filename)
    except (LoadError, OSError, RecursionError):
        return ()


def _why(file: Path, folder: Folder, reasons: Mapping[Path, str | None]) -> str | None:
    if folder.scratch:
        return f"the name {folder.scratch.name!r} marks a backup or an unfinished copy"
    for path in (file, *file.parents):
        if path in reasons:
            return reasons[path]
    return (
        "it is not where models are looked for: move it to NAME/model.onnx or "
        "NAME/1/model.onnx, or put a model-settings.json beside it"
    )
