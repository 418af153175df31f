"""One more instance of a model, with all its threads, for a request that is alone."""

import functools
import random
import time
from collections.abc import Callable

from ..core.errors import RequestError
from ..core.logs import logger
from ..core.resources import free_memory, is_machine_busy, memory_limit
from ..core.runtime_tuning import return_free_memory
from ..core.spare_cpus import SpareCpus
from ..core.tensors import Tensors
from .plan import ExecutionPlan
from .runner import WIDE, Runner
from .sessions import RunFailure
from .timing import MIN_WEIGHT_BYTES, fastest_times
from .tuning import Tuning
from .typical_inputs import enlarged

# A shorter run gains less than it takes to wake the other threads.
MIN_SECONDS = 0.001
_MIN_GAIN = 1.15
# For a moment, a virtual machine's cores may share one of the host's, unseen from
# within.
_PATIENCE_SECONDS = 2
_PAUSE_SECONDS = 1
# An idle server must not go on timing for ever.
_MAX_TIMINGS = 10
# Opening a session takes this many times its weights for a moment.
_COPIES_TO_OPEN = 2
# This share of the memory must stay free for requests and for other models.
_RESERVE = 1 / 4


class WideInstance:
    """Gives `runner` a wide instance if that is faster and fits, and says when to use
    it.

    The constructor blocks. Afterwards one thread at a time may call its methods.
    """

    def __init__(
        self, name: str, runner: Runner, plan: ExecutionPlan, tuning: Tuning
    ) -> None:
        self._name = name
        self._runner = runner
        self._threads = tuning.threads
        self._is_faster = False
        self._timings = 0
        # These are kept for as long as the wide instance is open and not yet timed.
        self._inputs: Tensors | None = None
        if _is_allowed(runner, plan, tuning):
            self._open(plan)
        self._spare_cpus = SpareCpus()

    def is_usable(self) -> bool:
        """A thread that has to share its core would hold up all the others."""
        return self._is_faster and self._spare_cpus.suffice_for(self._threads)

    def pause_before_timing(self) -> float | None:
        """Returns how long to be idle before `time_if_due`, or None if none is due.

        It varies, so that models that were loaded together are not timed together.
        """
        return _PAUSE_SECONDS * random.uniform(1, 2) if self._inputs else None

    def time_if_due(self, instance: int) -> None:
        """Catches up on a timing that other work disturbed. `instance` must be free."""
        if self._inputs and self._spare_cpus.suffice_for(self._threads):
            self._time(instance, self._inputs)

    def _open(self, plan: ExecutionPlan) -> None:
        sample = plan.samples[-1].inputs
        choices = (
            [sample] if plan.unbounded_reason else [enlarged(sample, plan), sample]
        )
        for inputs in choices:
            try:
                expected = self._runner.run(0, inputs)
                if expected.diverted:
                    continue
                (seconds,) = fastest_times([self._run_on(0, inputs)], turns=1)
                if seconds < MIN_SECONDS:
                    return
                self._runner.open_wide()
                actual = self._runner.run(WIDE, inputs)
            except (RequestError, RunFailure):
                self._runner.close_wide()
                continue
            if plan.tolerance.disagreement(expected.outputs, actual.outputs):
                self._runner.close_wide()
            else:
                self._time(0, inputs)
            return

    def _time(self, instance: int, inputs: Tensors) -> None:
        self._inputs = None
        self._timings += 1
        runs = [self._run_on(each, inputs) for each in (instance, WIDE)]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            narrow, wide = fastest_times(runs)
            while narrow < wide * _MIN_GAIN:
                if self._timings < _MAX_TIMINGS and is_machine_busy(self._threads):
                    self._inputs = inputs
                    return
                if time.monotonic() > deadline:
                    self._close()
                    return
                narrow, wide = map(min, (narrow, wide), fastest_times(runs))
        except (RequestError, RunFailure):
            self._close()
            return
        self._is_faster = True
        logger.info(
            "model %r runs a lone request on %d threads, %.1f times as fast",
            self._name,
            self._threads,
            narrow / wide,
        )

    def _close(self) -> None:
        self._runner.close_wide()
        return_free_memory()

    def _run_on(self, instance: int, inputs: Tensors) -> Callable[[], object]:
        return functools.partial(self._runner.run, instance, inputs)


def _is_allowed(runner: Runner, plan: ExecutionPlan, tuning: Tuning) -> bool:
    # A number of instances in the settings also says how many copies there may be.
    if (
        tuning.chosen_instances
        or runner.instances == 1
        or tuning.session.device != "CPU"
    ):
        return False
    if plan.weight_bytes < MIN_WEIGHT_BYTES or not plan.samples or plan.pools_threads:
        return False
    needed = _COPIES_TO_OPEN * plan.weight_bytes + memory_limit() * _RESERVE
    return free_memory() >= needed
