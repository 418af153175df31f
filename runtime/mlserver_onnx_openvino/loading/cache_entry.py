"""Writes and reads the files of one entry in the cache of verified models.

An entry is a ZIP file, whose checksums show any damage. Each large file lies beside it
instead, with its digest in the ZIP. A workspace on the same file system shares that by
a hard link, so the weights are on the disk once.
"""

import os
import secrets
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import LoadError
from ..engine.plan import LARGE_WEIGHT_BYTES
from . import cache_format
from .cache_key import file_digest

SUFFIX = ".verified"
LARGE_SUFFIX = ".weights"
DRAFT_SUFFIX = ".draft"
_VERDICT = "verdict"
_COPY_BYTES = 1 << 20


def write_entry(
    entry: Path, verdict: object, files: Sequence[Path], model: Path
) -> None:
    """`model` is only noted, so that a user can tell what the entry is for."""
    digests: dict[str, str | None] = {}
    for file in files:
        digests[file.name] = None
        if file.stat().st_size >= LARGE_WEIGHT_BYTES:
            digests[file.name] = digest = file_digest(file)
            with _draft_of(_beside(entry, digest)) as draft:
                file.chmod(0o600)
                _link_or_copy(file, draft)
    with _draft_of(entry) as draft:
        draft.touch(0o600)
        with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
            archive.comment = os.fsencode(model)
            archive.writestr(
                _VERDICT, cache_format.dumps((entry.name, digests, verdict))
            )
            for file in files:
                if digests[file.name] is None:
                    archive.write(file, file.name)


class EntryReader:
    """An open entry. Damage to it can show as nearly any error."""

    def __init__(self, entry: Path, archive: zipfile.ZipFile) -> None:
        self._entry = entry
        self._archive = archive
        self._digests: Mapping[str, str | None]
        self.verdict: Any
        name, self._digests, self.verdict = cache_format.loads(archive.read(_VERDICT))
        if name != entry.name:
            raise LoadError("it was made for another model")
        if any(os.sep in f"{name}{digest}" for name, digest in self._digests.items()):
            raise LoadError("it names a file in another folder")

    def extract(self, folder: Path) -> None:
        """Extracts all of the files or none, and replaces no file that exists."""
        targets = {folder / name: digest for name, digest in self._digests.items()}
        if any(map(os.path.lexists, targets)):
            raise LoadError("it names a file that is not its own")
        try:
            for target, digest in targets.items():
                if digest:
                    self._extract_large(target, digest)
                    continue
                with (
                    self._archive.open(target.name) as source,
                    target.open("xb") as copy,
                ):
                    shutil.copyfileobj(source, copy, _COPY_BYTES)
        except Exception:
            for target in targets:
                target.unlink(missing_ok=True)
            raise

    def _extract_large(self, target: Path, digest: str) -> None:
        source = _beside(self._entry, digest)
        _require_own(source.lstat())
        _link_or_copy(source, target)
        if file_digest(target) != digest:
            raise LoadError("its weights are damaged")


@contextmanager
def open_entry(entry: Path) -> Iterator[EntryReader]:
    with entry.open("rb") as file:
        _require_own(os.fstat(file.fileno()))
        yield EntryReader(entry, zipfile.ZipFile(file))


def model_of(entry: Path) -> Path | None:
    """Returns the file of the model that was verified, if the entry can be read."""
    try:
        with zipfile.ZipFile(entry) as archive:
            return Path(os.fsdecode(archive.comment)) if archive.comment else None
    except (OSError, zipfile.BadZipFile):
        return None


def _beside(entry: Path, digest: str) -> Path:
    return entry.with_suffix(f".{digest[:16]}{LARGE_SUFFIX}")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Yields a free name. What the block writes there then replaces `path`."""
    key = path.name.partition("-")[0]
    draft = path.with_name(f"{key}-{secrets.token_hex(8)}{DRAFT_SUFFIX}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        # They are on different file systems, or on one without hard links.
        target.touch(0o600)
        shutil.copyfile(source, target)


def _require_own(status: os.stat_result) -> None:
    """Refuses a file that another user could have written, as it is served unverified.

    Its group may write to it, since Kubernetes gives a volume to a group.
    """
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
        raise LoadError("another user owns it, or anyone may write to it")
