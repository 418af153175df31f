"""A private folder for one loaded model's prepared graphs and weights.

Sessions map the weights from here, so all instances share one copy of them, and nothing
that happens to the user's files can reach a version that is serving.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from ..core.errors import LoadError

_PREFIX = "mlserver-onnx-openvino-"
# Created once the folder is locked. A folder without it may still be getting set up.
_MARKER = "locked"
_workspaces = weakref.WeakSet["Workspace"]()


class Workspace:
    """Makes a folder, and removes it at `close`. Any thread may use it.

    Given the `path` of another process's workspace, it shares that one instead.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._lock = threading.Lock()
        # The key is the file's name.
        self._descriptors: dict[str, int] = {}
        self._release = weakref.finalize(self, _close_all, self._descriptors)
        self._remove: Callable[[], object] = lambda: None
        _workspaces.add(self)
        if path:
            self.path = path
            self.hold_files()
        else:
            self._make_own()

    def hold_files(self) -> None:
        """Keep the files open, so that their contents outlive a cleaning of TMPDIR."""
        for file in self.path.iterdir():
            if file.is_file() and file.name not in (_MARKER, *self._descriptors):
                self._descriptors[file.name] = os.open(file, os.O_RDONLY)

    def restored(self) -> Path:
        """Returns the folder with all held files.

        If any is gone, it is a new folder.
        """
        with self._lock:
            if not all((self.path / name).exists() for name in self._descriptors):
                self._remove()
                self._make_own()
                try:
                    for name, descriptor in self._descriptors.items():
                        _copy(descriptor, self.path / name)
                except OSError as error:
                    self._remove()
                    raise LoadError(
                        f"cannot restore the model's copy in {self.path}: {error}"
                    ) from None
                _close_all(self._descriptors)
                self.hold_files()
            return self.path

    def close(self) -> None:
        self._remove()
        self._release()
        _remove_orphans(self.path.parent)

    def _make_own(self) -> None:
        self.path = _make_folder()
        # The lock ends with the process, however that ends.
        lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self._remove = weakref.finalize(self, _remove, self.path, lock)
        (self.path / _MARKER).touch()
        _remove_orphans(self.path.parent)


def remove_workspaces() -> None:
    """For a process about to end abruptly: its own, and those of dead processes."""
    for workspace in list(_workspaces):
        workspace.close()
    _remove_orphans(Path(tempfile.gettempdir()))


def _make_folder() -> Path:
    # In a container with a read-only root, shared memory may be all there is.
    causes = []
    for parent in (None, "/dev/shm"):
        try:
            return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        except OSError as error:
            causes.append(error.strerror)
    raise LoadError(
        f"no folder to prepare the model in ({causes[0]}): point TMPDIR at a "
        "writable one"
    )


def _copy(descriptor: int, target: Path) -> None:
    with open(descriptor, "rb", closefd=False) as source, target.open("wb") as copy:
        source.seek(0)
        shutil.copyfileobj(source, copy)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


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
