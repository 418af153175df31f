"""Bounds what one model version holds at a time, in requests and in bytes."""

import asyncio
import contextlib
import time

from np_gzip_core.limits import SETTING, max_request_bytes

from ..core.errors import Overloaded

# The memory budget, as a multiple of the request size limit. One request may count
# three times: on the wire, inflated and decoded.
BUDGET_IN_SIZE_LIMITS = 4
# Clients that retry at once would spend the CPU on being refused. Past this many
# refusals in a second, each is delayed, by at most the pause below.
_REFUSALS_A_SECOND = 400
_LONGEST_PAUSE_SECONDS = 0.5


class AdmissionController:
    """Counts the requests of one model version. Only the event loop uses it."""

    def __init__(self, max_queue: int, instances: int) -> None:
        self._max_queue, self._max_requests = max_queue, max_queue + instances
        self.free_bytes = BUDGET_IN_SIZE_LIMITS * max_request_bytes()
        self._next_refusal = 0.0
        self.emptied: asyncio.Event | None = None
        self.in_flight = 0

    def admit(self, size: int) -> "Permit":
        if self.in_flight >= self._max_requests:
            raise Overloaded(
                f"the queue is full at {self._max_queue} requests "
                "(the model's `max_queue`)"
            )
        permit = Permit(self)
        if size:
            permit.charge(size)
        self.in_flight += 1
        return permit

    def refusal_delay(self) -> float:
        """How many seconds to hold back a 429. The first ones of a burst get 0."""
        now = time.monotonic()
        due = max(self._next_refusal, now - 1) + 1 / _REFUSALS_A_SECOND
        self._next_refusal = min(due, now + _LONGEST_PAUSE_SECONDS)
        return max(0, self._next_refusal - now)

    async def wait_until_empty(self, timeout: float) -> None:
        if self.in_flight:
            self.emptied = self.emptied or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.emptied.wait(), timeout)


class Permit:
    """One request's place in the queue and its bytes, until its `with` block ends."""

    __slots__ = ("_controller", "_size", "acquired_at")

    def __init__(self, controller: AdmissionController) -> None:
        self._controller, self._size = controller, 0
        self.acquired_at = time.monotonic()

    def charge(self, size: int) -> None:
        """Count more bytes against the memory budget, or raise `Overloaded`."""
        if size > self._controller.free_bytes:
            raise Overloaded(
                f"the queue is full at {BUDGET_IN_SIZE_LIMITS * max_request_bytes()} "
                f"bytes ({BUDGET_IN_SIZE_LIMITS} times {SETTING})"
            )
        self._controller.free_bytes -= size
        self._size += size

    def __enter__(self) -> "Permit":
        return self

    def __exit__(self, *_: object) -> None:
        controller = self._controller
        controller.free_bytes += self._size
        controller.in_flight -= 1
        if controller.emptied and not controller.in_flight:
            controller.emptied.set()
