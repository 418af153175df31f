"""The server's memory budget, and the clients that hold some of it while they stall."""

import asyncio
import functools
from collections.abc import Callable
from types import TracebackType

from np_gzip_core.limits import max_request_bytes

from ..config.server_settings import server_settings
from ..core.errors import Abandoned
from .shared_counters import FixedCounter, SharedCounter

# The budget, as a multiple of the request size limit.
BUDGET_IN_SIZE_LIMITS = 8
_TICK_SECONDS = 0.25
# A transfer is slow once it is this many seconds behind this rate.
_SLACK_SECONDS = 2.0
_SLOW_BYTES_PER_SECOND = 64 * 1024


class MemoryBudget:
    """The bytes that the requests of all front ends hold. It is for the event loop."""

    def __init__(self) -> None:
        self.capacity = BUDGET_IN_SIZE_LIMITS * max_request_bytes()
        self.used = SharedCounter(FixedCounter.HELD_BYTES)
        self._shortages = SharedCounter(FixedCounter.SHORTAGES)
        self._known_shortages = 0
        self.transfers: set[Transfer] = set()
        self.ticking_loop: asyncio.AbstractEventLoop | None = None

    def evict_slow_clients(self, until: Callable[[], bool]) -> None:
        """Drop slow transfers, so that their memory goes to callers who can use it."""
        for transfer in [each for each in self.transfers if each.slack <= 0]:
            if until():
                return
            transfer.drop("the caller was too slow, and its memory was needed")

    def report_shortage(self) -> None:
        """Makes the other front ends drop their slow transfers at their next tick."""
        self._shortages.add(1)
        self._known_shortages += 1

    def start_ticking(self, loop: asyncio.AbstractEventLoop) -> None:
        self.ticking_loop = loop
        self._known_shortages = self._shortages.total()
        loop.call_later(_TICK_SECONDS, self._tick, loop)

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        """Counts time in ticks, so that a pause of this process is not held against a
        client.
        """
        timeout = server_settings().client_timeout_seconds
        for transfer in list(self.transfers):
            transfer.slack -= _TICK_SECONDS
            transfer.silence += _TICK_SECONDS
            if transfer.silence > timeout:
                transfer.drop(f"the caller sent or read nothing for {timeout:g} s")
        if self._shortages.total() > self._known_shortages:
            self.evict_slow_clients(until=lambda: False)
        self.ticking_loop = None
        if self.transfers:
            self.start_ticking(loop)


@functools.cache
def memory_budget() -> MemoryBudget:
    return MemoryBudget()


class Transfer:
    """A `with` block in which the current task waits for a client to send or to read.

    The block ends with `Abandoned` if the client falls silent, or if it is slow while
    memory is short. `release` is called first, to give its memory back at once.
    """

    __slots__ = ("_cause", "_release", "_task", "silence", "slack")

    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release
        self._cause = ""
        self.slack = _SLACK_SECONDS
        self.silence = 0.0

    def __enter__(self) -> "Transfer":
        self._task = asyncio.current_task()
        budget = memory_budget()
        budget.transfers.add(self)
        if budget.ticking_loop is not (loop := asyncio.get_running_loop()):
            budget.start_ticking(loop)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        memory_budget().transfers.discard(self)
        task = self._task
        self._task = None
        was_dropped = task and self._cause and not task.uncancel()
        if was_dropped and kind is asyncio.CancelledError:
            raise Abandoned(self._cause) from None

    def progress(self, size: int) -> None:
        earned = size / _SLOW_BYTES_PER_SECOND
        self.slack = min(max(self.slack, 0) + earned, _SLACK_SECONDS)
        self.silence = 0.0

    def drop(self, cause: str) -> None:
        # The task that asks for memory is not waiting, so it cannot be interrupted.
        if self._task and self._task is not asyncio.current_task():
            memory_budget().transfers.discard(self)
            self._cause = cause
            self._release()
            self._task.cancel()
