"""Tells whether a file's contents have changed, mostly without reading them."""

import os
import stat
import threading
import zlib
from pathlib import Path
from typing import NamedTuple

import cachetools

_BLOCKS = 64
_BLOCK_BYTES = 16 * 1024
_MAX_FILES = 100_000


class Stamp(NamedTuple):
    """A value that changes whenever a file's contents do."""

    size: int
    modified: int
    # This is the file's ctime, but it ignores changes to links or permissions alone.
    changed: int


class _Seen(NamedTuple):
    stamp: Stamp
    ctime: int
    metadata: tuple[int, ...]
    checksum: int


# The key is a file's device and inode.
_seen = cachetools.FIFOCache[tuple[int, int], _Seen](_MAX_FILES)
_lock = threading.Lock()


def stamp_of(path: Path, status: os.stat_result) -> Stamp:
    """Returns the file's stamp.

    A copy can keep a file's size and date, and then only the ctime shows the change.
    But a new hard link changes the ctime too. So we ignore a new ctime if the number of
    links or the permissions changed with it, and samples of the contents did not.
    """
    key = (status.st_dev, status.st_ino)
    ctime = status.st_ctime_ns
    stamp = Stamp(status.st_size, status.st_mtime_ns, ctime)
    with _lock:
        last = _seen.get(key)
    is_alike = last is not None and last.stamp[:2] == stamp[:2]
    if last and is_alike and last.ctime == ctime:
        return last.stamp
    try:
        checksum = _checksum(path, status)
    except OSError:
        return stamp
    metadata = status.st_nlink, status.st_mode, status.st_uid, status.st_gid
    if last and is_alike and last.metadata != metadata and last.checksum == checksum:
        stamp = last.stamp
    with _lock:
        _seen[key] = _Seen(stamp, ctime, metadata, checksum)
    return stamp


def _checksum(path: Path, status: os.stat_result) -> int:
    """Sums all of a file of up to 1 MiB, or blocks from throughout a larger one."""
    checksum = 0
    step = max(status.st_size // _BLOCKS, _BLOCK_BYTES)
    if stat.S_ISREG(status.st_mode):
        with path.open("rb", buffering=0) as file:
            for start in range(0, status.st_size, step):
                block = os.pread(file.fileno(), _BLOCK_BYTES, start)
                checksum = zlib.crc32(block, checksum)
    return checksum
