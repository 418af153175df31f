"""A model file, examined and opened."""

import ctypes
from pathlib import Path

from ..core.logs import logger, printable
from ..verification.launcher import Order, examine
from .runner import Runner
from .tuning import Tuning
from .workspace import Workspace


class Engine:
    """Making one blocks for as long as the examination and the warm-up take."""

    def __init__(self, name: str, model: Path, tuning: Tuning) -> None:
        self._workspace = Workspace()
        try:
            self.plan = examine(Order(model, tuning), self._workspace.path)
            self.runner = Runner(name, self.plan, tuning, self._workspace.path)
        except BaseException:
            self._workspace.close()
            raise
        self.max_batch_size = tuning.max_batch_size
        for warning in self.plan.warnings:
            logger.warning("model %r: %s", name, printable(warning))
        if self.max_batch_size > 1 and (reason := self.plan.unbatched_reason):
            logger.warning("model %r is served unbatched: %s", name, printable(reason))
            self.max_batch_size = 1
        _return_free_memory()

    def close(self) -> None:
        self.runner.close()
        self._workspace.close()
        _return_free_memory()


def _return_free_memory() -> None:
    """Compiling frees about as much as it keeps, and glibc would hold on to it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
