"""From the path on the command line to the model that a server would make of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import LoadError
from ...core.files import ModelFiles
from ...core.settings import ModelOptions, parse_options
from ...core.tensors import listed
from ...core.versions import version_key
from ...model_store.scan import FolderScan
from ...model_store.settings_files import parameter, read_settings


@dataclass(frozen=True)
class CheckedModel:
    name: str
    files: ModelFiles
    # Where its model-settings.json lies or belongs, and what that says today.
    home: Path
    values: dict[str, Any]
    options: ModelOptions


def find_model(path: Path) -> CheckedModel:
    """If the folder has several versions, this picks the newest."""
    entries = [e for e in FolderScan(path, read_settings).entries if e.is_ours]
    if not entries:
        # This raises, and says what is wrong with the path.
        files = ModelFiles.locate(path)
        return CheckedModel(path.name, files, path, {}, ModelOptions())
    if len(names := sorted({entry.name for entry in entries})) > 1:
        raise LoadError(f"{path} holds the models {listed(names)}: name one's folder")
    entry = max(entries, key=lambda found: version_key(found.version))
    entry.settings()
    options = parse_options(ModelOptions, parameter(entry.values, "extra"))
    files = ModelFiles.locate(entry.location, entry.version, entry.home)
    values = entry.values
    if path.is_file():
        values = {"parameters": {"uri": path.name}}
    return CheckedModel(entry.name, files, entry.home, values, options)
