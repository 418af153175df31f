"""A private folder for one loaded model's prepared graphs and weights.

Sessions map the weights from here, so all instances share one copy of them, and nothing
that happens to the user's files can reach a version that is serving.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from ..core.errors import LoadError

_PREFIX = "mlserver-onnx-openvino-"
# Created once the folder is locked. A folder without it may still be getting set up.
_MARKER = "locked"


class Workspace:
    def __init__(self) -> None:
        self.path = _make_folder()
        # The lock ends with the process, however that ends.
        lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self._remove = weakref.finalize(self, _remove, self.path, lock)
        (self.path / _MARKER).touch()
        _remove_orphans(self.path.parent)

    def close(self) -> None:
        self._remove()


def _make_folder() -> Path:
    # In a container with a read-only root, shared memory may be all there is.
    for parent in (None, "/dev/shm"):
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    raise LoadError("no folder to prepare the model in: point TMPDIR at a writable one")


def _remove(path: Path, lock: int) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


def _remove_orphans(parent: Path) -> None:
    """Clear up after killed processes."""
    for path in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if not (path / _MARKER).exists():
                continue
            lock = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(lock)
