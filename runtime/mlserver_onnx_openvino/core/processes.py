"""Starting our own child processes, and having them end with their parent."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PARENT_VARIABLE = "_MLSERVER_OPENVINO_PARENT"
# The option of `prctl` for a signal at the parent's death, from prctl.h.
_PR_SET_PDEATHSIG = 1
_PARENT_POLL_SECONDS = 0.25


def start_child(
    module: str, *arguments: str, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module, which has to call `become_child`. The options are `Popen`'s."""
    variables = {
        # numpy would start a thread for each of the machine's cores.
        "OPENBLAS_NUM_THREADS": "1",
        # Weights in huge pages load faster, and are read with fewer TLB misses.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **os.environ,
    }
    return subprocess.Popen(
        # -P keeps a module in the working folder from shadowing a library. With -u,
        # no output is lost when the process is killed.
        [sys.executable, "-P", "-u", "-m", module, *arguments],
        stdin=subprocess.DEVNULL,
        env=variables | {_PARENT_VARIABLE: str(os.getpid())},
        # A Ctrl-C is meant for the server.
        start_new_session=True,
        **options,
    )


def become_child() -> int:
    """Makes this process die with its parent, and returns the parent's id."""
    parent = int(os.environ.pop(_PARENT_VARIABLE))
    _signal_at_parents_death(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If memory runs out, the kernel should take this process and spare the server.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    return parent


def exit_after_parent(parent: int, clean_up: Callable[[], None]) -> None:
    """Replaces the kill at the parent's death with an exit that runs `clean_up` first.

    That needs the GIL, which compiling a model holds for seconds. So call this after
    the model is compiled.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
        try:
            clean_up()
        finally:
            os._exit(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()
    _signal_at_parents_death(0)


def describe_exit(code: int) -> str:
    """Says how a process ended. A negative return code is the number of a signal."""
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, from outside or for lack of memory"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"died of {name}"


def _signal_at_parents_death(number: int) -> None:
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, number)
