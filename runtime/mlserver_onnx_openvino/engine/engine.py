"""A verified model with its sessions open."""

import functools

from ..core.errors import RequestError
from ..core.runtime_tuning import return_free_memory
from ..core.tensors import Tensors
from .plan import ExecutionPlan
from .runner import Runner
from .timing import MIN_WEIGHT_BYTES, fastest_times
from .tuning import Tuning
from .wide_instance import WideInstance
from .workspace import Workspace

# Most of what a batch can gain comes with this many rows. More would only add latency.
_SHARED_ROWS = 4
_MIN_GAIN = 1.1
# A longer run is bound by its arithmetic, which a batch does not lessen.
_MAX_SHARED_SECONDS = 0.1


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
        self.wide = WideInstance(name, self.runner, plan, tuning)
        # This is 0 unless the rows are independent, and so may be batched or split.
        self.max_batch_size = 0 if plan.unbatched_reason else tuning.max_batch_size
        return_free_memory()

    def rows_worth_sharing(self, inputs: Tensors) -> int:
        """Times this one row, and returns how many such should share a run."""
        if self.plan.unbatched_reason or self.plan.weight_bytes < MIN_WEIGHT_BYTES:
            return 1
        batch = {name: array.repeat(_SHARED_ROWS, 0) for name, array in inputs.items()}
        alone, together = (
            functools.partial(self.runner.run, 0, each) for each in (inputs, batch)
        )
        try:
            if fastest_times([alone], turns=2)[0] > _MAX_SHARED_SECONDS:
                return 1
            one, several = fastest_times([alone, together], turns=2)
        except RequestError:
            return 1
        return _SHARED_ROWS if one * _SHARED_ROWS >= several * _MIN_GAIN else 1

    def close(self) -> None:
        self.runner.close()
        self._workspace.close()
        return_free_memory()
