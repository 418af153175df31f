"""The models under a root, by name, with what has to be remembered between looks."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import LoadError
from ..files import local_path
from ..versions import version_key
from .entries import Entry
from .layout import Survey
from .settings_files import Values, is_for_us, read_settings


class Catalogue:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._last_good: dict[Path, Values] = {}
        self._renamed: str | None = None
        # What the last look found odd.
        self.notices: list[str] = []

    def look(self) -> dict[str, list[Entry]]:
        """Each model's versions, newest first. It blocks on the file system."""
        self.notices = []
        survey = Survey(self.root, self._read)
        uri = os.environ.get("MLSERVER_MODEL_URI", "")
        if not survey.entries and uri and is_for_us({}):
            survey = Survey(Path(local_path(uri)).absolute(), self._read)
        self.notices += survey.notices
        models: dict[str, dict[str | None, Entry]] = {}
        for entry in self._named_by_environment(survey.entries):
            first = models.setdefault(entry.name, {}).setdefault(entry.version, entry)
            if first is not entry:
                self.notices.append(
                    f"{entry.location} is left out: {first.location} has the same "
                    f"name, {entry.name!r}, and version"
                )
        return {
            name: [found[v] for v in sorted(found, key=version_key, reverse=True)]
            for name, found in models.items()
        }

    def _read(self, path: Path) -> Values:
        try:
            self._last_good[path] = read_settings(path)
        except LoadError as error:
            if path not in self._last_good:
                raise
            self.notices.append(f"{error}. Its last good contents stay in force")
        return self._last_good[path]

    def _named_by_environment(self, entries: list[Entry]) -> list[Entry]:
        """KServe names the one model of a folder. It keeps the name when others come."""
        name = os.environ.get("MLSERVER_MODEL_NAME")
        names = {entry.name for entry in entries}
        if len(names) == 1 and all(entry.is_ours for entry in entries):
            (self._renamed,) = names
        if not name or name in names:
            return entries
        return [
            replace(e, name=name) if e.name == self._renamed else e for e in entries
        ]
