"""Bounds what one model version holds at a time, in requests and in bytes."""

import asyncio
import contextlib
import time

from np_gzip_core.limits import SETTING, max_request_bytes

from ..core.errors import Overloaded

# One request may count three times: on the wire, inflated and decoded.
LIMITS_HELD = 4
# Clients that retry at once would spend the CPU on being refused. Past this many
# refusals in a second, each is held back, for at most the pause below.
_REFUSALS_A_SECOND = 400
_LONGEST_PAUSE = 0.5


class AdmissionController:
    def __init__(self, max_queue: int, instances: int) -> None:
        self._max_queue, self._places = max_queue, max_queue + instances
        self._room = LIMITS_HELD * max_request_bytes()
        self._inside = 0
        self._next_refusal = 0.0
        self._emptied: asyncio.Event | None = None

    def enter(self) -> "Permit":
        if self._inside >= self._places:
            raise Overloaded(
                f"the queue is full at {self._max_queue} requests "
                "(the model's `max_queue`)"
            )
        self._inside += 1
        return Permit(self)

    def pause_before_refusal(self) -> float:
        """Seconds. None of the first refusals of a burst waits."""
        now = time.monotonic()
        due = max(self._next_refusal, now - 1) + 1 / _REFUSALS_A_SECOND
        self._next_refusal = min(due, now + _LONGEST_PAUSE)
        return max(0, self._next_refusal - now)

    def take(self, size: int) -> None:
        if size > self._room:
            raise Overloaded(
                f"the queue is full at {LIMITS_HELD * max_request_bytes()} bytes "
                f"({LIMITS_HELD} times {SETTING})"
            )
        self._room -= size

    def leave(self, size: int) -> None:
        self._room += size
        self._inside -= 1
        if self._emptied and not self._inside:
            self._emptied.set()

    async def emptied(self, patience: float) -> None:
        if self._inside:
            self._emptied = self._emptied or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), patience)


class Permit:
    __slots__ = ("_gate", "_size")

    def __init__(self, gate: AdmissionController) -> None:
        self._gate, self._size = gate, 0

    def charge(self, size: int) -> None:
        self._gate.take(size)
        self._size += size

    def release(self) -> None:
        self._gate.leave(self._size)
