"""Bounds what one model version holds at a time, in requests and in bytes."""

import asyncio
import contextlib
import copy
import functools
import time
from typing import NamedTuple

from np_gzip_core.limits import SETTING

from ..core.errors import Overloaded
from ..core.messages import SMALL_BYTES
from .memory import BUDGET_IN_SIZE_LIMITS, memory_budget
from .shared_counters import FixedCounter, SharedCounter

# One version may hold half of the budget. It can always use this share, even if the
# other versions have used up the budget.
_RESERVED_SHARE = 1 / 64
# Clients that retry at once would spend the CPU on being refused. Past this many
# refusals in a second, each is delayed, by at most the pause below.
_REFUSALS_PER_SECOND = 400
_MAX_PAUSE_SECONDS = 0.5


class Usage(NamedTuple):
    """What a model version holds, in all front ends."""

    # This counts the requests that are in the queue or in a run.
    requests: SharedCounter
    bytes: SharedCounter


class AdmissionController:
    """Counts the requests of one model version, on the event loop.

    Front ends that admit requests at the same instant may each exceed a limit by one
    request.
    """

    def __init__(
        self, max_queue: int, instances: int, usage: Usage | None = None
    ) -> None:
        self._max_queue = max_queue
        self.max_requests = max_queue + instances
        self.budget = memory_budget()
        self._next_refusal = 0.0
        self.emptied: asyncio.Event | None = None
        self.usage = usage or Usage(SharedCounter(), SharedCounter())
        self.in_flight, self.used_bytes = self.usage
        # This counts this front end's requests in flight, including those still being
        # uploaded.
        self.unanswered = 0

    def queue_full(self) -> Overloaded:
        return Overloaded(
            f"the queue is full at {self._max_queue} requests (the model's `max_queue`)"
        )

    def require_bytes(self, size: int) -> None:
        """Raise `Overloaded` unless there is room for `size` more."""
        budget = self.budget

        def fits() -> bool:
            version_bytes = self.used_bytes.total() + size
            used = budget.used.total() + size
            return version_bytes <= budget.capacity * _RESERVED_SHARE or (
                version_bytes <= budget.capacity / 2 and used <= budget.capacity
            )

        if not fits():
            budget.evict_slow_clients(until=fits)
        if not fits():
            budget.report_shortage()
            raise Overloaded(
                f"the memory budget is used up. It is {budget.capacity} bytes "
                f"({BUDGET_IN_SIZE_LIMITS} times {SETTING}), and half of that for "
                "one model"
            )

    def refusal_delay(self) -> float:
        """Returns how many seconds to delay a 429.

        The first refusals of a burst get 0.
        """
        now = time.monotonic()
        due = max(self._next_refusal, now - 1) + 1 / _REFUSALS_PER_SECOND
        self._next_refusal = min(due, now + _MAX_PAUSE_SECONDS)
        return max(0, self._next_refusal - now)

    async def wait_until_empty(self, timeout: float) -> None:
        if self.unanswered:
            self.emptied = self.emptied or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.emptied.wait(), timeout)


@functools.cache
def unrouted_admission() -> AdmissionController:
    """Returns the controller for bytes that belong to none of our models, or to none
    yet.
    """
    usage = Usage(
        SharedCounter(FixedCounter.UNROUTED_REQUESTS),
        SharedCounter(FixedCounter.UNROUTED_BYTES),
    )
    return AdmissionController(max_queue=0, instances=1, usage=usage)


class Permit:
    """Counts one request's bytes, until `release` or the end of its `with` block.

    The request is in the queue only between `enter_queue` and `leave_queue`. So a
    client that is slow to send or to read keeps no other client waiting.
    """

    __slots__ = ("_controller", "_is_answered", "_is_queued", "_size", "acquired_at")

    def __init__(self, controller: AdmissionController) -> None:
        """Raises `Overloaded` if the queue is full, so that no body is read in vain."""
        if controller.in_flight.total() >= controller.max_requests:
            raise controller.queue_full()
        controller.unanswered += 1
        self._controller = controller
        self._size = 0
        self._is_queued = False
        self._is_answered = False
        self.acquired_at = time.monotonic()

    def enter_queue(self) -> None:
        controller = self._controller
        if controller.in_flight.total() >= controller.max_requests:
            raise controller.queue_full()
        controller.in_flight.add(1)
        self._is_queued = True

    def charge(self, size: int) -> None:
        """Count more bytes against the memory budget, or raise `Overloaded`."""
        controller = self._controller
        # A lone request is bounded by the size limit and by `max_memory_bytes`.
        if (
            self._size + size > SMALL_BYTES
            and controller.budget.used.total() > self._size
        ):
            controller.require_bytes(size)
        self.hold(size)

    def expect(self, size: int) -> None:
        """Raise `Overloaded` now if `size` more bytes would not fit."""
        self.charge(size)
        self.hold(-size)

    def hold(self, size: int) -> None:
        """Count bytes that exist already, so that later requests find less room."""
        if size:
            self._controller.used_bytes.add(size)
            self._controller.budget.used.add(size)
            self._size += size

    def leave_queue(self, reply_bytes: int) -> None:
        """The model is done with the request. Only its reply is counted from now on."""
        controller = self._controller
        self.hold(reply_bytes - self._size)
        if not self._is_answered:
            self._is_answered = True
            if self._is_queued:
                controller.in_flight.add(-1)
            controller.unanswered -= 1
            if controller.emptied and not controller.unanswered:
                controller.emptied.set()

    def hand_over(self, reply_bytes: int) -> "Permit":
        """Works like `leave_queue`, but charges the reply to a new permit that outlives
        this one.
        """
        self.release()
        successor = copy.copy(self)
        successor.hold(reply_bytes)
        return successor

    def release(self) -> None:
        self.leave_queue(0)

    def __enter__(self) -> "Permit":
        return self

    def __exit__(self, *_: object) -> None:
        if self._size or not self._is_answered:
            self.leave_queue(0)
