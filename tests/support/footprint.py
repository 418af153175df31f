"""Starts `serve` with folders of its own, and watches its memory and its disk space."""

import contextlib
import sys
import threading
from pathlib import Path

import psutil

from tests.support.exports import NO_TELEMETRY
from tests.support.server import Server

COMMAND = Path(sys.executable).with_name("mlserver-onnx-openvino")


def serve(home, *arguments):
    """Returns a server with default settings, which keeps all its files in `home`."""
    return Server(
        None,
        command=[COMMAND, "serve", *arguments],
        env=NO_TELEMETRY | {"HF_ASSETS_CACHE": str(home / "assets")},
        openvino_cache_dir=str(home / "cache"),
        openvino_poll_seconds=None,
        openvino_frontends=None,
    )


def disk_bytes(*folders):
    """A file with several hard links counts once."""
    sizes = {}
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            for path in folder.rglob("*"):
                status = path.lstat()
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


class Footprint:
    """The peaks of a process with its children, and of some folders, during a block.

    The memory is the sum of their resident sets, so it includes mapped files.
    """

    def __init__(self, pid, *folders):
        self.memory = 0
        self.disk = 0
        self._process = psutil.Process(pid)
        self._folders = folders
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()

    def _watch(self):
        while not self._ended.wait(0.1):
            with contextlib.suppress(psutil.Error):
                processes = [self._process, *self._process.children(recursive=True)]
                resident = sum(process.memory_info().rss for process in processes)
                self.memory = max(self.memory, resident)
            self.disk = max(self.disk, disk_bytes(*self._folders))
