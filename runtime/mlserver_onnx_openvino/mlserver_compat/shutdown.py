"""Ends the process on time, whatever a thread, a client or another runtime is doing."""

import math
import multiprocessing
import os
import signal
import threading
import time

from ..core.logs import logger
from ..core.runs import active_runs
from ..engine.workspace import remove_workspaces

# Once MLServer has stopped, this is plenty for Python's own exit.
_EXIT_SECONDS = 3
_POLL_SECONDS = 0.05


class ExitTimer:
    """Starts counting when it is made."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._code = 0
        threading.Thread(target=self._wait, name="exit timer", daemon=True).start()
        # The thread needs the GIL. If that is never released, the kernel ends us.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds) + 1)

    def server_has_stopped(self, exit_code: int) -> None:
        """Python would still wait for the thread of a run that nobody wants."""
        if active_runs.all():
            self._deadline = min(self._deadline, time.monotonic() + _EXIT_SECONDS)
        self._code = exit_code

    def _wait(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(_POLL_SECONDS)
        try:
            if not self._code:
                logger.warning("exiting now, without waiting for what is still running")
            for worker in multiprocessing.active_children():
                worker.kill()
            remove_workspaces()
        finally:
            os._exit(self._code)
