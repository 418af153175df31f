"""Keeps verified models on disk, so that the next start need not verify them again.

Each file appears by a rename and never changes, so servers can share the folder
without locks.
"""

import contextlib
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..backends.spec import Verification
from ..config.server_settings import server_settings
from ..core.errors import LoadError
from ..core.logs import logger, printable
from ..core.paths import real
from ..core.resources import is_machine_busy
from .cache_entry import (
    DRAFT_SUFFIX,
    LARGE_SUFFIX,
    SUFFIX,
    model_of,
    open_entry,
    write_entry,
)
from .cache_key import CacheKey
from .kinds import chosen_task

# The folder may hold other files. Only files with these names are ever removed.
_OURS = re.compile(
    rf"([0-9a-f]{{32}}-\w+)({SUFFIX}|\.\w+{LARGE_SUFFIX}|{DRAFT_SUFFIX})"
)
# A draft of this age was left by a process that died.
_DRAFT_SECONDS = 3600


@dataclass(frozen=True, order=True)
class StoredEntry:
    """The files of one entry, or one draft."""

    last_used: float
    size: int
    files: list[Path]

    @property
    def is_draft(self) -> bool:
        return self.files[0].suffix == DRAFT_SUFFIX

    def model(self) -> Path | None:
        archives = (file for file in self.files if file.suffix == SUFFIX)
        return next(map(model_of, archives), None)

    def remove(self) -> None:
        for file in self.files:
            file.unlink(missing_ok=True)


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
        """If the model has an entry, this puts its files into `workspace`."""
        weights = None
        # Models that were fine-tuned from one differ only in their external data.
        for path in self._entries_of(key) if self.is_read else ():
            try:
                with open_entry(path) as entry:
                    verification: Verification = entry.verdict
                    _require_harmless(verification, key)
                    weights = weights or key.of_weights(verification.external_files)
                    if path.name != _name(key, weights):
                        continue
                    if _deserves_another_race(verification, key):
                        return None
                    entry.extract(workspace)
            except Exception as error:  # Damage can show as nearly any error.
                problem = printable(f"{path} is not used: {error}")
                logger.warning("the cache's entry %s", problem)
            else:
                with contextlib.suppress(OSError):
                    os.utime(path)
                return verification
        return None

    def store(
        self, key: CacheKey, verification: Verification, files: Sequence[Path]
    ) -> None:
        """Stores an entry. `files` are the files that the verification has written."""
        try:
            entry = self.folder / _name(
                key, key.of_weights(verification.external_files)
            )
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            for stored in self.entries():
                if entry in stored.files:
                    stored.remove()
            self._make_room(sum(path.stat().st_size for path in files))
            write_entry(entry, verification, files, real(key.graph))
            # Another server may have stored one meanwhile.
            self._make_room(0)
        except (OSError, LoadError) as error:
            logger.info("the model is not cached: %s", printable(str(error)))

    def entries(self) -> list[StoredEntry]:
        """Returns all entries and drafts, with the one used longest ago first."""
        groups = defaultdict[str, dict[Path, os.stat_result]](dict)
        for path in self.folder.glob("*"):
            if match := _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    groups[match[1]] |= {path: path.stat()}
        return sorted(
            StoredEntry(
                max(status.st_mtime for status in group.values()),
                sum(status.st_size for status in group.values()),
                list(group),
            )
            for group in groups.values()
            if group
        )

    def _entries_of(self, key: CacheKey) -> list[Path]:
        with contextlib.suppress(OSError):
            return list(self.folder.glob(_name(key, "*")))
        return []

    def _make_room(self, size: int) -> None:
        """Removes the entries that were used longest ago."""
        entries = self.entries()
        used = sum(entry.size for entry in entries)
        # The disk is often the one of TMPDIR, which the next load needs.
        limit = min(self.max_bytes, (used + shutil.disk_usage(self.folder).free) // 2)
        if size > limit:
            raise LoadError(f"it takes {size} bytes, and the cache may hold {limit}")
        for entry in entries:
            is_orphan = entry.last_used < time.time() - _DRAFT_SECONDS
            if is_orphan if entry.is_draft else used + size > limit:
                entry.remove()
                used -= entry.size


def _name(key: CacheKey, weights: str) -> str:
    return f"{key.text}-{weights}{SUFFIX}"


def _deserves_another_race(verification: Verification, key: CacheKey) -> bool:
    """A provider that won on a busy machine stands only until the machine is quiet."""
    generation = verification.generation
    was_busy = generation is not None and generation.was_timed_while_busy
    return was_busy and not is_machine_busy(key.threads)


def _require_harmless(verification: Verification, key: CacheKey) -> None:
    """An entry may choose neither code to import, nor files outside the workspace."""
    plans = [
        verification.plan,
        *(verification.generation.stages.values() if verification.generation else ()),
    ]
    if any(os.sep in plan.prefix for plan in plans):
        raise LoadError("it names a file in another folder")
    if key.pipeline:
        is_same_task = verification.task == chosen_task(key.pipeline)
    else:
        is_same_task = not verification.task or not (
            verification.task.options or "." in verification.task.name
        )
    if not is_same_task:
        raise LoadError("it names another pipeline than the model's settings do")
