"""A verified model with its sessions open."""

import ctypes

from ..core.logs import logger, printable
from .plan import ExecutionPlan
from .runner import Runner
from .tuning import Tuning
from .workspace import Workspace


class Engine:
    """Owns a model's workspace and sessions until `close`.

    The constructor compiles and warms the sessions, so call it off the event loop.
    """

    def __init__(
        self, name: str, plan: ExecutionPlan, tuning: Tuning, workspace: Workspace
    ) -> None:
        self.plan, self._workspace = plan, workspace
        self.runner = Runner(name, plan, tuning, workspace.path)
        self.max_batch_size = tuning.max_batch_size
        for warning in plan.warnings:
            logger.warning("model %r: %s", name, printable(warning))
        if self.max_batch_size > 1 and (reason := plan.unbatched_reason):
            logger.warning("model %r is served unbatched: %s", name, printable(reason))
            self.max_batch_size = 1
        _return_free_memory()

    def close(self) -> None:
        self.runner.close()
        self._workspace.close()
        _return_free_memory()


def _return_free_memory() -> None:
    """Compiling frees about as much memory as it keeps, and glibc would retain it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
