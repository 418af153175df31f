"""Lists the models under a root by name, and remembers what it must between scans."""

import functools
import os
from dataclasses import replace
from pathlib import Path

from ..core.errors import LoadError
from ..core.files import local_path
from ..core.versions import version_key
from .entries import Entry
from .scan import FolderScan
from .settings_files import Values, is_for_us, read_settings

# Each model's versions, newest first.
VersionsByName = dict[str, list[Entry]]


class Catalogue:
    """Scans the root on request. A scan blocks, so call it off the event loop.

    When a settings file turns malformed or the root disappears, the last good state
    is reported instead, so that the models that are serving stay loaded.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._last_good: dict[Path, Values] = {}
        self._renamed: str | None = None
        self._last: tuple[Path, VersionsByName] = (root, {})
        # Warnings from the last scan.
        self.notices: list[str] = []

    def scan(self) -> VersionsByName:
        place, last = self._last
        if last and not place.exists():
            self.notices = [f"{place} is gone. Its models stay loaded"]
            return last
        notices: list[str] = []
        read = functools.partial(self._read, notices)
        folder_scan = FolderScan(place := self.root, read)
        uri = os.environ.get("MLSERVER_MODEL_URI", "")
        if not folder_scan.entries and uri and is_for_us({}):
            folder_scan = FolderScan(place := Path(local_path(uri)).absolute(), read)
        found: dict[str, dict[str | None, Entry]] = {}
        for entry in self._named_by_environment(folder_scan.entries):
            first = found.setdefault(entry.name, {}).setdefault(entry.version, entry)
            if first is not entry:
                notices.append(
                    f"{entry.location} is left out: {first.location} has the same "
                    f"name, {entry.name!r}, and version"
                )
        models = {
            name: [entries[v] for v in sorted(entries, key=version_key, reverse=True)]
            for name, entries in found.items()
        }
        self.notices, self._last = notices + folder_scan.notices, (place, models)
        return models

    def _read(self, notices: list[str], path: Path) -> Values:
        try:
            self._last_good[path] = read_settings(path)
        except LoadError as error:
            if path not in self._last_good:
                raise
            notices.append(f"{error}. Its last good contents stay in force")
        return self._last_good[path]

    def _named_by_environment(self, entries: list[Entry]) -> list[Entry]:
        """Give a lone model the name that KServe sets. It keeps it if others appear."""
        name = os.environ.get("MLSERVER_MODEL_NAME")
        names = {entry.name for entry in entries}
        if len(names) == 1 and all(entry.is_ours for entry in entries):
            (self._renamed,) = names
        if not name or name in names:
            return entries
        return [
            replace(e, name=name) if e.name == self._renamed else e for e in entries
        ]
