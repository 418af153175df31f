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
# The folder may hold other files. Only files with these names are ever removed.
_OURS = re.compile(rf"[0-9a-f]{{32}}-\w+({_SUFFIX}|{_DRAFT})")
# A draft of this age was left by a process that died.
_DRAFT_SECONDS = 3600
_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class VerificationCache:
    """The cache's methods block. No fault of the cache fails a load."""

    folder: Path
    max_bytes: int
    # If this is false, each model is verified again, and its entry is replaced.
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
                    name, members, verification = cache_format.loads(
                        archive.read(_VERDICT)
                    )
                    if name != path.name:
                        raise LoadError("it was made for another model")
                    _require_harmless(verification, members, key)
                    weights = weights or key.of_weights(verification.external_files)
                    if name != _name(key, weights):
                        continue
                    _extract(archive, members, workspace)
            except Exception as error:  # Damage can show as nearly any error.
                problem = printable(f"{path} is not used: {error}")
                logger.warning("the cache's entry %s", problem)
            else:
                with contextlib.suppress(OSError):
                    os.utime(path)
                assert isinstance(verification, Verification)
                return verification
        return None

    def store(
        self, key: CacheKey, verification: Verification, files: Sequence[Path]
    ) -> None:
        """Stores an entry. `files` are the files that the verification has written."""
        try:
            name = _name(key, key.of_weights(verification.external_files))
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(sum(path.stat().st_size for path in files))
            verdict = cache_format.dumps(
                (name, [path.name for path in files], verification)
            )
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
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    entries.append((path.stat().st_mtime, path.stat().st_size, path))
        used = sum(length for _, length, _ in entries)
        # The disk is often the one of TMPDIR, which the next load needs.
        limit = min(self.max_bytes, (used + shutil.disk_usage(self.folder).free) // 2)
        if size > limit:
            raise LoadError(f"it takes {size} bytes, and the cache may hold {limit}")
        for date, length, path in sorted(entries):
            is_orphan = date < time.time() - _DRAFT_SECONDS
            if is_orphan if path.suffix == _DRAFT else used + size > limit:
                path.unlink(missing_ok=True)
                used -= length


def _name(key: CacheKey, weights: str) -> str:
    return f"{key.text}-{weights}{_SUFFIX}"


def _require_own(status: os.stat_result) -> None:
    """Refuses an entry that another user could have written, as it is served
    unverified.

    Its group may write to it, since Kubernetes gives a volume to a group.
    """
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
        raise LoadError("another user owns it, or anyone may write to it")


def _require_harmless(
    verification: Verification, members: Sequence[str], key: CacheKey
) -> None:
    """An entry may choose neither code to import, nor files outside the workspace."""
    plans = [
        verification.plan,
        *(verification.generation.stages.values() if verification.generation else ()),
    ]
    names = [*members, *(plan.prefix for plan in plans)]
    if any(os.sep in name for name in names):
        raise LoadError("it names a file in another folder")
    if key.pipeline:
        is_same_task = verification.task == chosen_task(key.pipeline)
    else:
        is_same_task = not verification.task or not (
            verification.task.options or "." in verification.task.name
        )
    if not is_same_task:
        raise LoadError("it names another pipeline than the model's settings do")


def _add(archive: zipfile.ZipFile, files: Sequence[Path]) -> None:
    for path in files:
        with (
            path.open("rb") as source,
            archive.open(path.name, "w", force_zip64=True) as copy,
        ):
            shutil.copyfileobj(source, copy, _COPY_BYTES)


def _extract(archive: zipfile.ZipFile, members: Sequence[str], folder: Path) -> None:
    """Extracts all of the members or none, and replaces no file that exists."""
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
