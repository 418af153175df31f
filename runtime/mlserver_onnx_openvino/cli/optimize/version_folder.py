"""Writes the winner as a whole version of the model, which appears all at once."""

import contextlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...config.files import REPORT_FILE, ModelFiles
from ...config.hub.folder import find
from ...config.settings_files import SETTINGS_FILE, Values, merged, read_settings
from ...config.triton.model_config import CONFIG_FILE
from ...config.versions import is_version, version_key
from ...core.errors import LoadError
from ...graph.storage import files_of
from ...loading.kinds import has_user_code
from ...loading.snapshot import files_below
from ...model_store.entries import task_files
from ..measure.choices import written_out
from ..measure.serving import Overrides
from ..measure.target import Target
from ..output import require_new_folder
from ..pull.drafts import publish
from .conversions import Conversion

# Graphs, their data, and weights for other frameworks.
_WEIGHTS = (
    *(".onnx", ".onnx_data", ".onnx.data", ".safetensors", ".h5", ".msgpack", ".ot"),
    *(".gguf", ".tflite", "pytorch_model.bin", "openvino_model.bin"),
)
_OWN_FILES = (SETTINGS_FILE, "settings.json", REPORT_FILE)


class VersionFolder:
    """The constructor raises `LoadError` if `path` is no place for a new version."""

    def __init__(self, target: Target, path: Path) -> None:
        self._target = target
        self.path = path
        source = target.source
        original = (
            source.location if source.location.is_dir() else source.location.parent
        )
        # The folder that has the original's versions, or would have.
        self._versions = (
            original.parent if original.name == source.version else original
        )
        self._is_sibling = is_version(path.name) and _same(path.parent, self._versions)
        require_new_folder(path)
        is_inside = original.resolve() in path.resolve().parents
        if is_inside and not self._is_sibling and original.name == source.version:
            raise LoadError(f"--output: {path} is within the version that is to stay")
        parent = next(folder for folder in path.parents if folder.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise LoadError(f"--output: cannot write to {parent}")

    def warnings(self) -> Iterator[str]:
        source = self._target.source
        name = self.path.name
        if not self._is_sibling:
            return
        if source.location.is_file() and (self._target.home / SETTINGS_FILE).exists():
            yield f"versions are not looked for while {SETTINGS_FILE} has a `uri`"
        if isinstance(policy := source.options.versions, list) and name not in policy:
            yield f"the model serves only the versions {policy}: add {name} to them"
        if source.version and version_key(name) < version_key(source.version):
            yield f"{name} is older than {source.version}, so it will not take over"

    @contextlib.contextmanager
    def draft(self, conversion: Conversion, settings: Overrides) -> Iterator[Path]:
        """Returns a hidden folder with all of the version but its report, during the
        block.
        """
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                prefix=".optimize-", dir=self.path.parent
            ) as outer:
                draft = Path(outer, self.path.name)
                draft.mkdir()
                self._copy_companions(draft)
                self._copy_graphs(conversion, draft)
                _write_json(draft / SETTINGS_FILE, self._settings(settings))
                yield draft
        except OSError as error:
            raise LoadError(f"cannot write {self.path}: {error}") from None

    def publish(self, draft: Path, report: Values) -> None:
        _write_json(draft / REPORT_FILE, report)
        self._copy_permissions(draft)
        publish(draft, self.path)

    def _copy_permissions(self, draft: Path) -> None:
        """Nobody may read of the new version what they may not of the original."""
        files = self._target.files
        settings = find(files.folders, SETTINGS_FILE)
        mode = self._graph_mode() & (settings.stat().st_mode if settings else -1)
        for name in (SETTINGS_FILE, REPORT_FILE):
            (draft / name).chmod(mode)
        draft.chmod(stat.S_IMODE(files.model.parent.stat().st_mode) | stat.S_IRWXU)

    def _graph_mode(self) -> int:
        """Returns the permissions that all the original's graphs and weights have."""
        mode = 0o777
        files = self._target.files
        for graph in files.parts or (files.model,):
            for file in files_of(graph):
                mode &= file.stat().st_mode
        return mode

    def files_in(self, draft: Path) -> ModelFiles:
        """Returns the draft's files, with the folders in which a server will look."""
        config = self._target.source.config
        files = ModelFiles.locate(draft, filename=config.filename if config else None)
        outer = self._target.files.folders
        shared = (f for f in outer if self._is_sibling and not self._is_original(f))
        return replace(files, folders=(draft, *shared))

    def _is_original(self, folder: Path) -> bool:
        """Returns whether a folder is the original version's, and not shared."""
        return folder != self._target.home and folder != self._versions

    def _copy_companions(self, draft: Path) -> None:
        """The nearest file of each name wins, as it does for the original."""
        target = self._target
        graphs = [target.files.model, *target.files.parts]
        weights = {file for graph in graphs for file in files_of(graph)}
        has_code = has_user_code(target.source.options.chosen_pipeline)
        for folder in reversed(target.files.folders):
            if self._is_sibling and not self._is_original(folder):
                continue
            files = (
                files_below(folder)
                if has_code or self._is_original(folder)
                else task_files(folder)
            )
            for file in files:
                is_weights = file in weights or file.name.endswith(_WEIGHTS)
                is_ours = file.name in _OWN_FILES or draft.parent in file.parents
                if not (is_weights or is_ours):
                    _copy(file, draft / file.relative_to(folder))
        if (config := target.source.config) and not self._is_sibling:
            _copy(config.path, draft / CONFIG_FILE)
            for name in config.label_files:
                _copy(config.path.parent / name, draft / name)

    def _copy_graphs(self, conversion: Conversion, draft: Path) -> None:
        config = self._target.source.config
        usual = (config.filename if config else None) or "model.onnx"
        mode = self._graph_mode()
        for graph in conversion.graphs:
            _, *data = files_of(graph)
            _copy(
                graph, draft / (graph.name if conversion.files.parts else usual), mode
            )
            for file in data:
                _copy(file, draft / file.relative_to(graph.parent), mode)

    def _settings(self, settings: Overrides) -> Values:
        target = self._target
        values = written_out(target, settings)
        parameters = dict(values.get("parameters") or {})
        values["parameters"] = parameters
        parameters.pop("uri", None)
        if parameters.pop("version", None) and self._is_sibling:
            parameters["version"] = self.path.name
        if not self._is_sibling:
            del values["name"]
            if target.source.options.versions != "all":
                values = merged(values, {"parameters": {"extra": {"versions": "all"}}})
            return values
        if "implementation" not in target.values:
            del values["implementation"]
        if "name" not in target.values:
            del values["name"]
        # The model's own file goes on deciding all that the search has not.
        shared = target.home / SETTINGS_FILE
        return _without(values, read_settings(shared) if shared.exists() else {})


def _without(values: Values, base: Values) -> Values:
    remaining = {}
    for key, value in values.items():
        if isinstance(value, dict) and key in ("parameters", "extra"):
            if inner := _without(value, base.get(key) or {}):
                remaining[key] = inner
        elif key not in base or base[key] != value:
            remaining[key] = value
    return remaining


def _same(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _copy(source: Path, target: Path, mode: int | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # An earlier copy may be read-only.
    shutil.copy(source, target)
    if mode is not None:
        target.chmod(mode)


def _write_json(path: Path, values: Values) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
