"""Lists the models under a root by name, and remembers what it must between scans."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..config.files import local_path
from ..config.settings_files import Values, is_for_us, merged, read_settings
from ..config.versions import version_key
from ..core.errors import LoadError
from .entries import Entry
from .leftovers import unserved_files
from .scan import FolderScan

# Each model's versions, newest first.
VersionsByName = dict[str, list[Entry]]


class Catalogue:
    """Scans the root on request. A scan blocks, so call it off the event loop.

    When a settings file turns malformed or the root disappears, the last good state
    is reported instead, so that the models that are serving stay loaded.

    `overrides` are merged over the settings of each of our models.
    """

    def __init__(self, root: Path, overrides: Values | None = None) -> None:
        self.root = root
        self._overrides = overrides
        self._last_good: dict[Path, Values] = {}
        self._renamed: str | None = None
        self._is_deep = False
        self._last: tuple[Path, VersionsByName] = (root, {})
        # Warnings from the last scan.
        self.notices: list[str] = []

    def scan(self) -> VersionsByName:
        root, last = self._last
        if last and not root.exists():
            self.notices = [f"{root} is gone. Its models stay loaded"]
            return last
        notices: list[str] = []
        read = functools.partial(self._read, notices)
        root, folder_scan = self._find_models(read)
        by_name: dict[str, dict[str | None, Entry]] = {}
        for entry in self._named_by_environment(folder_scan):
            if not _is_text(entry.name + (entry.version or "")):
                # No reply and no metric could hold it.
                notices.append(f"{entry.location} is left out: its name is not UTF-8")
                continue
            if self._overrides and entry.is_ours:
                entry = replace(entry, values=merged(entry.values, self._overrides))
            first = by_name.setdefault(entry.name, {}).setdefault(entry.version, entry)
            if first is not entry:
                twin = (
                    f"{first.location} has the same name, {entry.name!r}, and version"
                )
                if entry.is_ours:
                    folder_scan.left_out[entry.location] = twin
                else:
                    notices.append(f"{entry.location} is left out: {twin}")
        models = {
            name: [entries[v] for v in sorted(entries, key=version_key, reverse=True)]
            for name, entries in by_name.items()
        }
        notices += unserved_files(folder_scan.folders, models, folder_scan.left_out)
        self.notices = notices + folder_scan.notices
        self._last = (root, models)
        return models

    def _find_models(self, read: Callable[[Path], Values]) -> tuple[Path, FolderScan]:
        """Looks in the root, then at KServe's URI, then at any depth below the last."""
        roots = [self.root]
        if (uri := os.environ.get("MLSERVER_MODEL_URI", "")) and is_for_us({}):
            roots.append(Path(local_path(uri)).absolute())
        # Models that were found deep down stay when another is added further up.
        for root in roots[:-1] if self._is_deep else roots:
            if (scan := FolderScan(root, read)).entries:
                return root, scan
        scan = FolderScan(roots[-1], read, is_deep=True)
        self._is_deep = bool(scan.entries)
        return roots[-1], scan

    def _read(self, notices: list[str], path: Path) -> Values:
        try:
            self._last_good[path] = read_settings(path)
        except LoadError as error:
            if path not in self._last_good:
                raise
            notices.append(f"{error}. Its last good contents stay in force")
        return self._last_good[path]

    def _named_by_environment(self, scan: FolderScan) -> list[Entry]:
        """Give a lone model the name that KServe sets. It keeps it if others appear."""
        entries = scan.entries + scan.unconverted
        name = os.environ.get("MLSERVER_MODEL_NAME")
        names = {entry.name for entry in scan.entries or entries}
        if len(names) == 1 and all(entry.is_ours for entry in entries):
            (self._renamed,) = names
        if not name or name in names:
            return entries
        return [
            replace(e, name=name) if e.name == self._renamed else e for e in entries
        ]


def _is_text(name: str) -> bool:
    return name.encode(errors="replace").decode() == name
