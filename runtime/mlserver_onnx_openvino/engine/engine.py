"""A verified model with its sessions open."""

import ctypes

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
        self.plan = plan
        self._workspace = workspace
        self.runner = Runner(name, plan, tuning, workspace)
        # This is 0 unless the rows are independent, and so may be batched or split.
        self.max_batch_size = 0 if plan.unbatched_reason else tuning.max_batch_size
        return_free_memory()

    def close(self) -> None:
        self.runner.close()
        self._workspace.close()
        return_free_memory()


def return_free_memory() -> None:
    """Compiling frees about as much memory as it keeps, and glibc would retain it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
