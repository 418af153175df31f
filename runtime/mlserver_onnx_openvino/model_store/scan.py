"""Finds which folders under a root are models, and which are their versions."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..config.files import (
    is_openvino_ir,
    local_path,
    onnx_files,
    other_weights,
    unconverted,
)
from ..config.settings_files import SETTINGS_FILE, Values, is_for_us, merged, parameter
from ..config.triton.model_config import TritonConfig, find_config
from ..config.triton.reader import read_pbtxt
from ..config.versions import is_module, is_version, version_folders
from ..core.errors import LoadError
from ..core.paths import real
from ..core.resources import shortage_in
from .entries import Entry
from .hub_cache import is_outdated, is_snapshot, model_name
from .tree import walk


class FolderScan:
    """One scan of the root, which fills `entries`, `notices` and `left_out`.

    `read` returns the contents of a settings file. A model without settings is looked
    for in the root, its children and those of `models`; or at any depth if `is_deep`.
    """

    def __init__(
        self, root: Path, read: Callable[[Path], Values], is_deep: bool = False
    ) -> None:
        self._root = root
        self._read = read
        self._model_parents = (root, root / "models")
        self._claimed: set[Path] = set()
        self.entries: list[Entry] = []
        # Models that have weights only in another framework's format.
        self.unconverted: list[Entry] = []
        self.notices: list[str] = []
        # Why a file, or what is in a folder, is not served.
        self.left_out: dict[Path, str] = {}
        # Models in OpenVINO's own format, which we cannot serve.
        self._foreign_format: list[Entry] = []
        self.folders = walk(root)
        if root.is_file():
            self.entries.append(Entry(root.stem, None, root, root.parent, {}))
            return
        usable = [folder for folder in self.folders if not folder.scratch]
        # Models with settings go first: their `uri` may claim a folder without any.
        described = [self._home_of(f.path) for f in usable if SETTINGS_FILE in f.names]
        near = [
            self._home_of(folder.path)
            for folder in usable
            if folder.path.parent in self._model_parents
        ]
        for home in dict.fromkeys([*described, root, *near]):
            if home in described or real(home) not in self._claimed:
                self._visit(home)
        for folder in (folder.path for folder in usable if is_deep):
            homes = {entry.home for entry in self.entries + self._foreign_format}
            if homes.union(self.left_out).isdisjoint([folder, *folder.parents]):
                self._visit(folder)
        for each in usable:
            if other_weights(each.names) and (
                self._home_of(each.path) in (root, *near) or is_snapshot(each.path)
            ):
                with contextlib.suppress(OSError):
                    self._add_unconverted(each.path)
        if not self.entries:
            self.entries = self._foreign_format
        else:
            self.notices += [
                f"{entry.location} is left out: it holds OpenVINO IR, not ONNX"
                for entry in self._foreign_format
            ]

    def _home_of(self, folder: Path) -> Path:
        among_models = folder.parent in self._model_parents
        is_named_so = is_version(folder.name, among_models=among_models)
        if folder != self._root and is_named_so and not is_snapshot(folder):
            with contextlib.suppress(OSError):  # Its own visit reports this.
                return folder if self._versions(folder, None) else folder.parent
            return folder.parent
        return folder

    def _versions(self, location: Path, config: TritonConfig | None) -> list[Path]:
        if not location.is_dir():
            return []
        among_models = location in self._model_parents
        return [
            folder
            for folder in version_folders(location, among_models=among_models)
            if not is_snapshot(folder)
            and (_holds_model(folder, config) or (folder / SETTINGS_FILE).exists())
        ]

    def _visit(self, home: Path) -> None:
        is_described = os.path.exists(home / SETTINGS_FILE)
        try:
            base = self._read(home / SETTINGS_FILE) if is_described else {}
            name = base.get("name") or model_name(home)
            if home != self._root and not is_described and is_outdated(home):
                self.left_out[home] = "the hub's main branch is another snapshot"
            elif is_for_us(base):
                model = Entry(name, None, _location_of(home, base), home, base)
                self._visit_ours(model, is_described)
            else:
                self._visit_foreign(Entry(home.name, None, home, home, {}), base)
        except PermissionError as error:
            self.notices.append(f"cannot read {error.filename}: {error.strerror}")
        except (FileNotFoundError, NotADirectoryError):
            pass  # It is being removed.
        except Exception as error:  # Whatever is wrong with this folder stays with it.
            if shortage_in(str(error)):
                raise
            is_known = isinstance(error, LoadError)
            problem = str(error) if is_known else f"cannot read {home}: {error}"
            self._claimed.add(real(home))
            self.entries.append(Entry(home.name, None, home, home, {}, problem))

    def _add_unconverted(self, folder: Path) -> None:
        """It is no reason to end a start, as its ONNX file may be yet to come."""
        home = self._home_of(folder)
        served = [e.location for e in self.entries]
        if is_module(folder.name) or any(
            location.is_relative_to(folder)
            or (
                folder == home
                and folder.is_relative_to(location)
                and location != self._root
            )
            for location in served
        ):
            return
        if (error := unconverted(folder)) and real(folder) not in self._claimed:
            name = next(
                (e.name for e in self.entries if e.home == home), model_name(home)
            )
            version = None if home == folder else folder.name
            entry = Entry(
                name, version, folder, home, {}, str(error), stops_start=False
            )
            self.unconverted.append(entry)

    def _visit_foreign(self, model: Entry, base: Values) -> None:
        """A version's own settings may still name our runtime."""
        versions = self._versions(model.home, None)
        versions = [folder for folder in versions if (folder / SETTINGS_FILE).exists()]
        if (model.home / SETTINGS_FILE).exists():
            self._add_foreign(model.home, base)
        for folder in versions:
            self._visit_version(model, folder, is_described=True)
        if versions:
            self._claimed.add(real(model.home))

    def _visit_ours(self, model: Entry, is_described: bool) -> None:
        """`model` has no version yet, and its location is where the versions are."""
        location = model.location
        model = self._with_config(model)
        versions = self._versions(location, model.config)
        config = model.config
        if config and not (
            config.steps or is_described or versions or _holds_model(location, config)
        ):
            # Triton would choose another backend, by the name of the model's file.
            problem = (
                f"{config.path}: no version has {config.filename or 'an ONNX file'}"
            )
            model = replace(model, problem=problem, stops_start=False)
        if model.problem or (config and config.steps):
            # Neither has an ONNX file that marks a folder as a version.
            if location.is_dir():
                versions = version_folders(location, plain_numbers=True) or versions
            is_described = True
        elif config:
            versions = self._as_in_triton(versions, config)
        if not versions and (is_described or _holds_model(location, config)):
            version = parameter(model.values, "version")
            self._add(replace(model, version=version), is_described)
        elif versions:
            reason = f"model {model.name!r} has version folders"
            self.left_out |= dict.fromkeys(onnx_files(location), reason)
        for folder in versions:
            self._visit_version(model, folder, is_described)
        if is_described or versions:
            self._claimed.add(real(location))

    def _with_config(self, model: Entry) -> Entry:
        path = find_config(model.home, model.location)
        # The one of the folder above belongs to the model there.
        if path is None or path.parent == model.home.parent:
            return model
        try:
            config = read_pbtxt(path)
            if config.other_backend and "implementation" not in model.values:
                raise LoadError(f"{path}: {config.other_backend} is not supported")
        except LoadError as error:
            return replace(model, problem=str(error), stops_start=False)
        if config.ignored:
            fields = ", ".join(config.ignored)
            self.notices.append(
                f"{path}: these only tune Triton, and are ignored: {fields}"
            )
        return replace(model, config=config)

    def _as_in_triton(self, versions: list[Path], config: TritonConfig) -> list[Path]:
        kept = config.versions_among(versions)
        reason = f"Triton counts only whole numbers as versions of {config.path}"
        self.left_out |= dict.fromkeys(set(versions) - set(kept), reason)
        return kept

    def _visit_version(self, model: Entry, folder: Path, is_described: bool) -> None:
        base = model.values
        version_values = {}
        if parameter(base, "version") not in (None, folder.name):
            self.left_out[folder] = f"the settings in {model.home} name another version"
            return
        entry = replace(model, version=folder.name, location=folder)
        try:
            if (folder / SETTINGS_FILE).exists():
                version_values = self._read(folder / SETTINGS_FILE)
                is_described = True
            if not is_for_us(merged(base, version_values)):
                self._add_foreign(folder, version_values)
                return
            location = _location_of(folder, version_values)
        except LoadError as error:
            self.entries.append(replace(entry, problem=str(error)))
            return
        entry = replace(
            entry,
            name=version_values.get("name") or model.name,
            version=parameter(version_values, "version") or folder.name,
            location=location,
            values=merged(base, version_values),
        )
        self._add(entry, is_described)

    def _add(self, entry: Entry, is_described: bool) -> None:
        location = entry.location
        filename = entry.filename
        files = onnx_files(location, filename) if location.is_dir() else [location]
        folder = real(files[0].parent if files else location)
        # A version may be a link to another one, but a model is not found twice.
        if not (is_described or entry.version) and folder in self._claimed:
            return
        self._claimed.add(folder)
        is_servable = files or is_described or filename
        (self.entries if is_servable else self._foreign_format).append(entry)

    def _add_foreign(self, folder: Path, values: Values) -> None:
        name = (
            values.get("name") or os.environ.get("MLSERVER_MODEL_NAME") or folder.name
        )
        version = parameter(values, "version") or os.environ.get(
            "MLSERVER_MODEL_VERSION"
        )
        self.entries.append(Entry(name, version, folder, folder, values))
        location = folder / (parameter(values, "uri") or ".")
        self._claimed.add(real(location.parent if location.is_file() else location))


def _location_of(folder: Path, values: Values) -> Path:
    uri = local_path(parameter(values, "uri") or ".")
    if "\0" in uri:
        raise LoadError(f"{folder / SETTINGS_FILE}: parameters.uri is no valid path")
    return Path(os.path.normpath(folder / uri))


def _holds_model(folder: Path, config: TritonConfig | None) -> bool:
    """A version that lacks the config's own file still counts, so that it fails."""
    return bool(
        onnx_files(folder)
        or (config and onnx_files(folder, config.filename))
        or any(map(is_openvino_ir, folder.iterdir()))
    )
