"""A hidden folder to write into, which is removed however the program ends."""

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A server does not look into a hidden folder.
_PREFIX = ".pull-"
_DRAFT = "draft"


@contextlib.contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """Yields an empty folder, to be renamed once it is whole. For the main thread."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_orphans(parent)
    with contextlib.ExitStack() as stack:
        # As for Ctrl-C, all that was begun is then cleared away.
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, handler)
        outer = stack.enter_context(tempfile.TemporaryDirectory(None, _PREFIX, parent))
        stack.enter_context(_locked(Path(outer), fcntl.LOCK_EX))
        draft = Path(outer, _DRAFT)
        draft.mkdir()
        yield draft


def publish(draft: Path, folder: Path) -> None:
    """Renames a draft once it is on the disk, so that a power cut cannot harm it."""
    for path in draft.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file)
    draft.rename(folder)


def _remove_orphans(parent: Path) -> None:
    """A draft that nobody has locked was left by a process that was killed."""
    for draft in parent.glob(f"{_PREFIX}*/{_DRAFT}"):
        with (
            contextlib.suppress(OSError),
            _locked(draft.parent, fcntl.LOCK_EX | fcntl.LOCK_NB),
        ):
            shutil.rmtree(draft.parent)


@contextlib.contextmanager
def _locked(folder: Path, flags: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, flags)
        yield
    finally:
        os.close(descriptor)
