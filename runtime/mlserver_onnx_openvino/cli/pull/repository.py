"""One repository on the hub, through Hugging Face's own client and its cache."""

import contextlib
import functools
import glob
import json
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import disable_progress_bars

from ...config.hub.folder import read_json
from ...core.errors import LoadError
from ...core.paths import within
from ...core.progress import progress, say
from .download_progress import download_status
from .kept import assets_of
from .source import Source

_PATIENCE_SECONDS = 10
# The hub answers with these if a repository is private, gated or gone.
_REFUSALS = (401, 403, 404)


def is_refusal(error: BaseException | None) -> bool:
    """Whether the hub was reached, and said no. The client wraps some such errors."""
    if error is None:
        return False
    if isinstance(error, HfHubHTTPError) and error.response is not None:
        return error.response.status_code in _REFUSALS
    return is_refusal(error.__cause__)


class NotCached(LoadError):
    """The hub is not used, and the cache has nothing of the repository."""


class Repository(Source):
    """Without the hub, it has the files that it had when it was last pulled.

    One that only another program has put in the cache has the files that are there.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self.names = []
        self._listed: dict[str, RepoFile] = {}
        # The first download fixes this, in case the branch moves on meanwhile.
        self._commit = ""
        listing = assets_of(name) / f"{urllib.parse.quote(revision or 'main', '')}.json"
        # Why the hub is not used, if it is not.
        self._outage = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None
        if not self._outage:
            self._outage = self._list_files()
        if not self._outage:
            with contextlib.suppress(OSError):
                listing.parent.mkdir(parents=True, exist_ok=True)
                listing.write_text(json.dumps(self.names))
        elif listing.exists():
            self.names = read_json(listing)
        else:
            snapshot = self._snapshot(["config.json"])
            files = (path for path in snapshot.rglob("*") if path.is_file())
            self.names = [path.relative_to(snapshot).as_posix() for path in files]

    def fetch(self, names: Sequence[str]) -> Path:
        snapshot = self._snapshot(names)
        self._commit = snapshot.name
        for name in names:
            if not within(snapshot, name, "the file").exists():
                cause = self._outage or "the hub did not send it"
                raise LoadError(f"{name!r} is not in the cache, and {cause}")
        return snapshot

    def home(self) -> Path:
        return assets_of(self.name)

    def version(self) -> str:
        return self._commit

    def require_unchanged(self) -> None:
        """A commit never changes."""

    def _list_files(self) -> str | None:
        """Returns why the hub cannot be reached, if so."""
        try:
            # Unlike the listing, this call gives up on a hub that does not answer.
            hub.model_info(
                self.name, revision=self._revision, timeout=_PATIENCE_SECONDS
            )
            tree = hub.list_repo_tree(
                self.name, revision=self._revision, recursive=True
            )
            self._listed = {f.path: f for f in tree if isinstance(f, RepoFile)}
            self.names = list(self._listed)
        except Exception as error:  # Its HTTP library differs between its releases.
            if is_refusal(error):
                raise
            outage = f"{constants.ENDPOINT} cannot be reached ({type(error).__name__})"
            say(f"{outage}: looking for {self.name} in the cache")
            return outage
        return None

    def _snapshot(self, names: Sequence[str]) -> Path:
        files = [self._listed[name] for name in names if name in self._listed]
        status = functools.partial(download_status, self.name, files)
        disable_progress_bars()
        try:
            with progress(f"downloading {self.name}", status):
                folder = hub.snapshot_download(
                    self.name,
                    revision=self._commit or self._revision,
                    allow_patterns=[glob.escape(name) for name in names],
                    local_files_only=bool(self._outage),
                )
        except LocalEntryNotFoundError:
            if not self._outage:
                raise
            raise NotCached(f"it is not in the cache, and {self._outage}") from None
        return Path(folder)
