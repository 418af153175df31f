"""Keeps verified models on disk, so that the next start need not verify them again.

An entry is one ZIP file, whose checksums show any damage. It appears by a rename and
never changes, so servers can share the folder without locks.
"""

import contextlib
import os
import re
import shutil
import stat
import tempfile
import time
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..backends.spec import Verification
from ..config.server_settings import server_settings
from ..core.errors import LoadError
from ..core.logs import logger, printable
from . import cache_format
from .cache_key import CacheKey
from .kinds import chosen_task

_VERDICT = "verdict"
_SUFFIX = ".verified"
_DRAFT = ".draft"
# The folder may hold other things, and nothing else is ever removed.
_OURS = re.compile(rf"[0-9a-f]{{32}}-\w+({_SUFFIX}|{_DRAFT})")
# A draft of this age has lost its writer.
_DRAFT_SECONDS = 3600
_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class VerificationCache:
    """Its methods block. No fault of the cache fails a load."""

    folder: Path
    most_bytes: int
    # False has each model verified anew, and its entry replaced.
    is_read: bool = True

    @classmethod
    def configured(cls, is_read: bool = True) -> "VerificationCache | None":
        try:
            settings = server_settings()
        except ValueError as error:
            raise LoadError(str(error)) from None
        if not settings.cache_dir:
            return None
        return cls(Path(settings.cache_dir).absolute(), settings.cache_bytes, is_read)

    def fetch(self, key: CacheKey, workspace: Path) -> Verification | None:
        """If the model has an entry, this copies its graphs into `workspace`."""
        weights = None
        # Models that were fine-tuned from one differ only in their external data.
        for path in self._entries_of(key) if self.is_read else ():
            try:
                with path.open("rb") as file:
                    _require_own(os.fstat(file.fileno()))
                    archive = zipfile.ZipFile(file)
                    name, members, found = cache_format.loads(archive.read(_VERDICT))
                    if name != path.name:
                        raise LoadError("it was made for another model")
                    _require_harmless(found, members, key)
                    weights = weights or key.of_weights(found.external_files)
                    if name != _name(key, weights):
                        continue
                    _extract(archive, members, workspace)
            except Exception as error:  # Damage can show as nearly any error.
                place = printable(f"{path} is not used: {error}")
                logger.warning("the cache's entry %s", place)
            else:
                with contextlib.suppress(OSError):
                    os.utime(path)
                assert isinstance(found, Verification)
                return found
        return None

    def store(self, key: CacheKey, found: Verification, files: Sequence[Path]) -> None:
        """`files` are those that the verification has written."""
        try:
            name = _name(key, key.of_weights(found.external_files))
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(sum(path.stat().st_size for path in files))
            verdict = cache_format.dumps((name, [path.name for path in files], found))
            handle, draft = tempfile.mkstemp(_DRAFT, f"{key.text}-", self.folder)
            try:
                with open(handle, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(_VERDICT, verdict)
                    _add(archive, files)
                os.replace(draft, self.folder / name)
            finally:
                Path(draft).unlink(missing_ok=True)
            # Another server may have stored one meanwhile.
            self._make_room(0)
        except (OSError, LoadError) as error:
            logger.info("the model is not cached: %s", printable(str(error)))

    def _entries_of(self, key: CacheKey) -> list[Path]:
        with contextlib.suppress(OSError):
            return list(self.folder.glob(_name(key, "*")))
        return []

    def _make_room(self, size: int) -> None:
        """Removes the entries that were used longest ago."""
        found = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    found.append((path.stat().st_mtime, path.stat().st_size, path))
        used = sum(length for _, length, _ in found)
        # The disk is often the one of TMPDIR, which the next load needs.
        most = min(self.most_bytes, (used + shutil.disk_usage(self.folder).free) // 2)
        if size > most:
            raise LoadError(f"it takes {size} bytes, and the cache may hold {most}")
        for date, length, path in sorted(found):
            is_orphan = date < time.time() - _DRAFT_SECONDS
            if is_orphan if path.suffix == _DRAFT else used + size > most:
                path.unlink(missing_ok=True)
                used -= length


def _name(key: CacheKey, weights: str) -> str:
    return f"{key.text}-{weights}{_SUFFIX}"


def _require_own(status: os.stat_result) -> None:
    """An entry is served unverified. Kubernetes lets a volume's group write to it."""
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
        raise LoadError("another user owns it, or anyone may write to it")


def _require_harmless(
    found: Verification, members: Sequence[str], key: CacheKey
) -> None:
    """An entry may choose neither code to import, nor files outside the workspace."""
    plans = [
        found.plan,
        *(found.generation.stages.values() if found.generation else ()),
    ]
    names = [*members, *(plan.prefix for plan in plans)]
    if any(os.sep in name for name in names):
        raise LoadError("it names a file in another folder")
    if key.pipeline:
        is_own_task = found.task == chosen_task(key.pipeline)
    else:
        is_own_task = not found.task or not (
            found.task.options or "." in found.task.name
        )
    if not is_own_task:
        raise LoadError("it names another pipeline than the model's settings do")


def _add(archive: zipfile.ZipFile, files: Sequence[Path]) -> None:
    for path in files:
        with (
            path.open("rb") as source,
            archive.open(path.name, "w", force_zip64=True) as copy,
        ):
            shutil.copyfileobj(source, copy, _COPY_BYTES)


def _extract(archive: zipfile.ZipFile, members: Sequence[str], folder: Path) -> None:
    """All of the members, or none. No file that is there already is replaced."""
    written = []
    try:
        for member in members:
            with archive.open(member) as source, (folder / member).open("xb") as copy:
                written.append(folder / member)
                shutil.copyfileobj(source, copy, _COPY_BYTES)
    except Exception:
        for path in written:
            path.unlink()
        raise
