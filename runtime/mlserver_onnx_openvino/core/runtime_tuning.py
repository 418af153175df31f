"""Process-wide settings of Python and of glibc's allocator that suit a server."""

import contextlib
import ctypes
import gc
import os
import resource
import sys

# This is more objects than the requests in flight hold, so they alone trigger no
# collection.
_GC_THRESHOLD = 10_000
_MAX_DESCRIPTORS = 1 << 16
_SWITCH_INTERVAL_SECONDS = 0.0005
# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_FROM_HEAP_BYTES = 8 << 20
_FREE_HEAP_KEPT_BYTES = 32 << 20


def tune_process() -> None:
    # A full collection would otherwise walk all imported modules, a pause of 100 ms.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    # An inference thread needs the GIL several times in each run, and by default a busy
    # event loop would keep it waiting for 5 ms each time.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    _keep_freed_memory()
    _allow_more_descriptors()


def return_free_memory() -> None:
    """Compiling frees about as much memory as it keeps, and glibc would retain it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _allow_more_descriptors() -> None:
    """Raises the limit on open files.

    The usual 1,024 is for programs that use `select`.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = _MAX_DESCRIPTORS if hard < 0 else min(hard, _MAX_DESCRIPTORS)
    if 0 <= soft < target:
        with contextlib.suppress(OSError, ValueError):  # macOS has a lower cap.
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))


def _keep_freed_memory() -> None:
    """By default, glibc returns the memory of a large body to the system at once.

    The next request then pays a page fault for every 4 KB of its own body.
    """
    if any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_")) for name in os.environ):
        # The operator has tuned the allocator already.
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _FREE_HEAP_KEPT_BYTES)
