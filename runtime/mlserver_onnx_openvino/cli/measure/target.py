"""Finds the model that a server would make of a path on the command line."""

from dataclasses import dataclass
from pathlib import Path

from ...config.files import ModelFiles
from ...config.settings_files import Values, read_settings
from ...config.versions import is_version, version_key
from ...core.errors import LoadError
from ...core.tensors import listed
from ...loading.model_source import ModelSource
from ...mlserver_compat.adapter import content_types
from ...model_store.scan import FolderScan
from ...model_store.version_policy import allowed_versions
from ...protocols.interface import ContentTypes


@dataclass(frozen=True)
class Target:
    name: str
    source: ModelSource
    files: ModelFiles
    # Where its model-settings.json lies or belongs, and what that says today.
    home: Path
    values: Values
    content_types: ContentTypes
    # The hub name or the path that it was made from, if its folder is only temporary.
    origin: str | None = None


def find_model(path: Path) -> Target:
    """Finds the model.

    Of several versions, it picks the newest that would be served.
    """
    if not path.exists():
        raise LoadError(f"{path} does not exist. Expected an .onnx file or a folder")
    # A version's folder stands for that version of the model around it.
    parent_scan = (
        FolderScan(path.parent, read_settings) if is_version(path.name) else None
    )
    scanned = (
        [e for e in parent_scan.entries if e.location == path and e.version]
        if parent_scan
        else []
    )
    scanned = scanned or FolderScan(path, read_settings).entries
    scanned = scanned or FolderScan(path, read_settings, is_deep=True).entries
    entries = [entry for entry in scanned if entry.is_ours]
    if not entries:
        ModelFiles.locate(path)  # This says what is wrong with the path, if it can.
        raise LoadError(f"the settings in {path} name another runtime")
    names = sorted({entry.name for entry in entries})
    if len(names) > 1:
        raise LoadError(f"{path} holds the models {listed(names)}: name one's folder")
    entries.sort(key=lambda scanned: version_key(scanned.version), reverse=True)
    entry = next(iter(allowed_versions(entries)[0]), entries[0])
    settings = entry.settings()
    source = ModelSource.of(settings)
    if source.config and source.config.steps:
        steps = listed(step.model for step in source.config.steps)
        raise LoadError(f"{path} is an ensemble: name one of its models, {steps}")
    values = {"parameters": {"uri": path.name}} if path.is_file() else entry.values
    return Target(
        entry.name, source, source.files(), entry.home, values, content_types(settings)
    )
