"""From the path on the command line to the model that a server would make of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import LoadError
from ...core.files import ModelFiles
from ...core.settings import ModelOptions
from ...core.tensors import listed
from ...core.versions import version_key
from ...model_store.scan import FolderScan
from ...model_store.settings_files import parameter, read_settings
from ...model_store.version_policy import allowed_versions
from ...serving.model_source import ModelSource


@dataclass(frozen=True)
class CheckedModel:
    name: str
    files: ModelFiles
    # Where its model-settings.json lies or belongs, and what that says today.
    home: Path
    values: dict[str, Any]
    options: ModelOptions


def find_model(path: Path) -> CheckedModel:
    """Of several versions, this picks the newest that would be served."""
    found = FolderScan(path, read_settings).entries
    found = found or FolderScan(path, read_settings, is_deep=True).entries
    entries = [entry for entry in found if entry.is_ours]
    if not entries:
        # This raises, and says what is wrong with the path.
        files = ModelFiles.locate(path)
        return CheckedModel(path.name, files, path, {}, ModelOptions())
    if len(names := sorted({entry.name for entry in entries})) > 1:
        raise LoadError(f"{path} holds the models {listed(names)}: name one's folder")
    entries.sort(key=lambda found: version_key(found.version), reverse=True)
    entry = next(iter(allowed_versions(entries)[0]), entries[0])
    entry.settings()
    extra = parameter(entry.values, "extra")
    source = ModelSource.read(entry.location, entry.version, entry.home, extra, None)
    if source.config and source.config.steps:
        steps = listed(step.model for step in source.config.steps)
        raise LoadError(f"{path} is an ensemble: name one of its models, {steps}")
    files, options = source.files(), source.options
    values = entry.values
    if path.is_file():
        values = {"parameters": {"uri": path.name}}
    return CheckedModel(entry.name, files, entry.home, values, options)
