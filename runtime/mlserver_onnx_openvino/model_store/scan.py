"""Which folders under a root are models, and which are their versions."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..core.errors import LoadError
from ..core.files import is_openvino_ir, local_path, onnx_files
from ..core.versions import is_scratch, is_version, version_folders
from .entries import Entry
from .settings_files import SETTINGS_FILE, Values, is_for_us, merged, parameter

_SKIPPED = ("__pycache__", "node_modules", "site-packages", "lost+found")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class FolderScan:
    """One scan of the root, which fills `entries` and `notices`.

    `read` returns the contents of a settings file.
    """

    def __init__(self, root: Path, read: Callable[[Path], Values]) -> None:
        self._root, self._read = root, read
        self._model_parents = (root, root / "models")
        self._claimed: set[Path] = set()
        self.entries: list[Entry] = []
        self.notices: list[str] = []
        # Models in OpenVINO's own format, which we cannot serve.
        self._foreign_format: list[Entry] = []
        if root.is_file():
            self.entries.append(Entry(root.stem, None, root, root.parent, {}))
            return
        # Models with settings go first: their `uri` may claim a folder without any.
        described = [self._home_of(folder) for folder in _with_settings(root)]
        bare = [
            self._home_of(f)
            for parent in self._model_parents
            for f in _children(parent)
        ]
        for home in dict.fromkeys([*described, root, *bare]):
            if home in described or home.resolve() not in self._claimed:
                self._visit(home)
        if not self.entries:
            self.entries = self._foreign_format
        else:
            self.notices += [
                f"{entry.location} is left out: it holds OpenVINO IR, not ONNX"
                for entry in self._foreign_format
            ]

    def _home_of(self, folder: Path) -> Path:
        among_models = folder.parent in self._model_parents
        if folder != self._root and is_version(folder.name, among_models=among_models):
            return folder if self._versions(folder) else folder.parent
        return folder

    def _versions(self, place: Path) -> list[Path]:
        if not place.is_dir():
            return []
        return [
            folder
            for folder in version_folders(
                place, among_models=place in self._model_parents
            )
            if _holds_model(folder) or (folder / SETTINGS_FILE).exists()
        ]

    def _visit(self, home: Path) -> None:
        is_described = (home / SETTINGS_FILE).exists()
        try:
            base = self._read(home / SETTINGS_FILE) if is_described else {}
            ours = is_for_us(base)
            place = _place(home, base) if ours else home
            versions = self._versions(place)
            if not ours:
                if is_described:
                    self._add_foreign(home, base)
                base, versions = (
                    {},
                    [v for v in versions if (v / SETTINGS_FILE).exists()],
                )
            elif not versions and (is_described or _holds_model(place)):
                self._add(home, place, base, parameter(base, "version"), is_described)
            elif versions and onnx_files(place):
                self.notices.append(
                    f"{onnx_files(place)[0]} is left out, as there are version folders"
                )
            for folder in versions:
                self._visit_version(home, folder, base, is_described)
            if (home / "config.pbtxt").exists() and ours:
                self.notices.append(
                    f"{home / 'config.pbtxt'} is ignored: use {SETTINGS_FILE}"
                )
            if is_described or versions:
                self._claimed.add(place.resolve())
        except LoadError as error:
            self._claimed.add(home.resolve())
            self.entries.append(Entry(home.name, None, home, home, {}, str(error)))
        except PermissionError as error:
            self.notices.append(f"cannot read {error.filename}: {error.strerror}")
        except (FileNotFoundError, NotADirectoryError):
            pass  # It is being removed.

    def _visit_version(
        self, home: Path, folder: Path, base: Values, is_described: bool
    ) -> None:
        if parameter(base, "version") not in (None, folder.name):
            return
        own: Values = {}
        try:
            if (folder / SETTINGS_FILE).exists():
                own, is_described = self._read(folder / SETTINGS_FILE), True
            if not is_for_us(merged(base, own)):
                self._add_foreign(folder, own)
                return
            place = _place(folder, own)
        except LoadError as error:
            name = base.get("name") or home.name
            self.entries.append(
                Entry(name, folder.name, folder, home, base, str(error))
            )
            return
        version = parameter(own, "version") or folder.name
        self._add(home, place, merged(base, own), version, is_described)

    def _add(
        self,
        home: Path,
        place: Path,
        values: Values,
        version: str | None,
        is_described: bool,
    ) -> None:
        files = onnx_files(place) if place.is_dir() else [place]
        folder = (files[0].parent if files else place).resolve()
        # A version may be a link to another one, but a model is not found twice.
        if not (is_described or version) and folder in self._claimed:
            return
        self._claimed.add(folder)
        entry = Entry(values.get("name") or home.name, version, place, home, values)
        (self.entries if files or is_described else self._foreign_format).append(entry)

    def _add_foreign(self, folder: Path, values: Values) -> None:
        name = (
            values.get("name") or os.environ.get("MLSERVER_MODEL_NAME") or folder.name
        )
        version = parameter(values, "version") or os.environ.get(
            "MLSERVER_MODEL_VERSION"
        )
        self.entries.append(Entry(name, version, folder, folder, values))
        place = folder / (parameter(values, "uri") or ".")
        self._claimed.add((place.parent if place.is_file() else place).resolve())


def _place(folder: Path, values: Values) -> Path:
    return Path(os.path.normpath(folder / local_path(parameter(values, "uri") or ".")))


def _holds_model(folder: Path) -> bool:
    return bool(onnx_files(folder)) or any(map(is_openvino_ir, folder.iterdir()))


def _children(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as listing:
            found = [Path(child.path) for child in listing if child.is_dir()]
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        return []
    return [
        child
        for child in sorted(found, key=lambda child: (child.is_symlink(), child))
        if not (is_scratch(child.name) or child.name in _SKIPPED)
        and not any(os.path.exists(child / mark) for mark in _ENVIRONMENT_MARKS)
    ]


def _with_settings(root: Path) -> Iterator[Path]:
    """Every folder with a settings file, at any depth, outer ones first."""
    level, seen = [root], set()
    while level:
        deeper = []
        for folder in level:
            if (real := folder.resolve()) not in seen:
                seen.add(real)
                if os.path.exists(folder / SETTINGS_FILE):
                    yield folder
                deeper += _children(folder)
        level = deeper
