"""Bounds what one model version holds at a time, in requests and in bytes."""

import asyncio
import contextlib

from mlserver_np_gzip._limits import SETTING, max_request_bytes

from ..errors import Overloaded

# One request may count three times: on the wire, inflated and decoded.
LIMITS_HELD = 4


class Gate:
    def __init__(self, max_queue: int, lanes: int) -> None:
        self._max_queue, self._places = max_queue, max_queue + lanes
        self._room = LIMITS_HELD * max_request_bytes()
        self._inside = 0
        self._emptied: asyncio.Event | None = None

    def enter(self) -> "Ticket":
        if self._inside >= self._places:
            raise Overloaded(
                f"the queue is full at {self._max_queue} requests "
                "(the model's `max_queue`)"
            )
        self._inside += 1
        return Ticket(self)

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


class Ticket:
    __slots__ = ("_gate", "_size")

    def __init__(self, gate: Gate) -> None:
        self._gate, self._size = gate, 0

    def charge(self, size: int) -> None:
        self._gate.take(size)
        self._size += size

    def release(self) -> None:
        self._gate.leave(self._size)
