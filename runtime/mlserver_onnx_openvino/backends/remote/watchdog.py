"""Decides when a model's own process has to end because of a run.

OpenVINO cannot be interrupted, so ending the process is the only way to stop one.
"""

import asyncio
import time
from collections.abc import Callable, Collection

from ...core.errors import Abandoned, OutOfMemory, RequestError, RunTooLong
from ...core.resources import free_memory, memory_limit, own_memory
from ...core.runs import ActiveRun, active_runs
from ..spec import ModelSpec
from .server import ModelServer

_TICK_SECONDS = 0.05
# A run that nobody waits for gets this long to finish, or as long as a restart takes.
_MIN_GRACE_SECONDS = 1.0
# When less than this share of the container's memory is free, we end the runs that have
# taken more than this share. Otherwise the kernel would choose something to kill.
_RESERVE_SHARE = 0.06

_Verdict = tuple[list[ActiveRun], RequestError]


class Watchdog:
    """Checks the active runs from the event loop, while there is any work.

    It calls `end` once, with the calls that are to blame and the error for them.
    """

    def __init__(
        self,
        server: ModelServer,
        spec: ModelSpec,
        load_seconds: float,
        end: Callable[[Collection[int], RequestError], None],
    ) -> None:
        self._server = server
        self._end = end
        self._max_seconds = spec.options.max_run_seconds
        self._max_bytes = spec.tuning.max_memory_bytes
        self._reserve_bytes = memory_limit() * _RESERVE_SHARE
        self._grace = max(_MIN_GRACE_SECONDS, load_seconds)
        self._is_ticking = False
        # These are the time and the process's memory at the last check.
        self._checked_at = time.monotonic()
        self._memory = self._memory_in_use()
        # For each run, these have the memory before it began, and when its last caller
        # left.
        self._memory_before: dict[ActiveRun, int] = {}
        self._abandoned_at: dict[ActiveRun, float] = {}

    def wake(self) -> None:
        """Call this before a request starts."""
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _memory_in_use(self) -> int:
        return own_memory() - self._server.input_bytes

    def _tick(self) -> None:
        runs = active_runs.all()
        now = time.monotonic()
        memory = self._memory_in_use()
        if active_runs.compiled_at > self._checked_at:
            self._memory_before = {}
            self._memory = memory
        self._memory_before = {
            r: self._memory_before.get(r, self._memory) for r in runs
        }
        self._checked_at = now
        self._memory = memory
        verdict = runs and (
            self._too_long(runs, now)
            or self._too_large(runs)
            or self._unwanted(runs, now)
        )
        if verdict:
            self._end({call for run in verdict[0] for call in run.calls}, verdict[1])
        elif runs or self._server.calls:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        else:
            self._is_ticking = False

    def _too_long(self, runs: list[ActiveRun], now: float) -> _Verdict | None:
        if self._max_seconds is None:
            return None
        due = now - self._max_seconds
        compiled_at = active_runs.compiled_at
        if late := [run for run in runs if max(run.started, compiled_at) < due]:
            return late, RunTooLong(
                f"a run took more than {self._max_seconds:g} s "
                "(the model's `max_run_seconds`)"
            )
        return None

    def _too_large(self, runs: list[ActiveRun]) -> _Verdict | None:
        """Memory is not known for one run, so all active runs share the blame."""
        grown = self._memory - min(self._memory_before.values())
        if grown > self._max_bytes * len(runs):
            return runs, OutOfMemory(
                f"a run took more than {self._max_bytes:.0f} bytes of memory "
                "(the model's `max_memory_bytes`)"
            )
        if grown > self._reserve_bytes and free_memory() < self._reserve_bytes:
            return runs, OutOfMemory(
                f"a run had taken {grown} bytes of memory, and the server was running "
                "out of it (see the model's `max_memory_bytes`)"
            )
        return None

    def _unwanted(self, runs: list[ActiveRun], now: float) -> _Verdict | None:
        waiting = self._server.calls
        self._abandoned_at = {
            run: self._abandoned_at.get(run, now)
            for run in runs
            if waiting.isdisjoint(run.calls)
        }
        due = now - self._grace
        # A restart would waste the work of a long run that somebody does wait for.
        if any(run.started < due and run not in self._abandoned_at for run in runs):
            return None
        if any(left < due for left in self._abandoned_at.values()):
            return [], Abandoned("a run went on after all its callers had left")
        return None
