"""A model's folder on this machine, as a source to convert from."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import LoadError
from ...core.paths import within
from ...loading.snapshot import files_below
from .kept import local_home, short_digest
from .selection import matching
from .source import Source

# No conversion reads these, so a user may edit them at no cost.
_UNREAD = (".jinja", "generation_config.json", "tokenizer_config.json")


class LocalFolder(Source):
    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self._folder = folder
        self.names = [
            path.relative_to(folder).as_posix() for path in files_below(folder)
        ]
        # The files that a conversion may read. `fetch` adds to them.
        self._sources = set(matching(self.names, ["*.safetensors*"]))
        self._stamps = self._stamps_now()

    def fetch(self, names: Sequence[str]) -> Path:
        for name in names:
            if not within(self._folder, name, "the file").exists():
                raise LoadError(f"it lacks {name!r}")
        self.require_unchanged()
        self._sources.update(name for name in names if not name.endswith(_UNREAD))
        self._stamps = self._stamps_now()
        return self._folder

    def home(self) -> Path:
        """This also removes the conversions of files that have since changed."""
        home = local_home(self._folder)
        for path in home.glob("[!.]*/"):
            if not path.name.startswith(self.version()):
                shutil.rmtree(path, ignore_errors=True)
        return home

    def version(self) -> str:
        return short_digest(self._stamps)

    def require_unchanged(self) -> None:
        if self._stamps_now() != self._stamps:
            raise LoadError("its files changed while they were converted: try again")

    def _stamps_now(self) -> list[tuple[str, int, int]]:
        """A copy can keep a file's size and date, but not its `ctime`."""
        statuses = {
            name: (self._folder / name).stat() for name in sorted(self._sources)
        }
        return [(name, s.st_size, s.st_ctime_ns) for name, s in statuses.items()]
