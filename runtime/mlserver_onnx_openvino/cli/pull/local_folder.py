"""A model's folder on this machine, as a source to convert from."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import LoadError
from ...core.paths import within
from ...loading.snapshot import files_below
from .kept import local_home, short_digest
from .source import Source

# No conversion reads these, and some of them change all the time.
_UNREAD = (".log", ".out", ".md", ".jinja", "settings.json")


class LocalFolder(Source):
    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self._folder = folder
        self.names = [
            path.relative_to(folder).as_posix() for path in files_below(folder)
        ]
        self._version = self._current_version()

    def fetch(self, names: Sequence[str]) -> Path:
        for name in names:
            if not within(self._folder, name, "the file").exists():
                raise LoadError(f"it lacks {name!r}")
        return self._folder

    def home(self) -> Path:
        """This also removes the conversions of files that have since changed."""
        home = local_home(self._folder)
        for path in home.glob("[!.]*/"):
            if not path.name.startswith(self._version):
                shutil.rmtree(path, ignore_errors=True)
        return home

    def version(self) -> str:
        return self._version

    def require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise LoadError("its files changed while they were converted: try again")

    def _current_version(self) -> str:
        """A copy can keep a file's size and date, but not its `ctime`."""
        stamps = []
        for name in self.names:
            if not name.endswith(_UNREAD):
                status = (self._folder / name).stat()
                stamps.append((name, status.st_size, status.st_ctime_ns))
        return short_digest(stamps)
