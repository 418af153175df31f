"""Tracks what this process's threads are running, so that a watchdog can see it."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

# The number of the call from another process that the current task is answering.
current_call: ContextVar[int] = ContextVar("current_call", default=0)


@dataclass(slots=True, eq=False)
class ActiveRun:
    """One run of a graph, or one step of a pipeline."""

    calls: Sequence[int]
    started: float


class ActiveRuns:
    """Each thread records its own run here. Any thread may read them."""

    def __init__(self) -> None:
        self._by_thread: dict[int, ActiveRun] = {}
        self._compiling: set[int] = set()
        self._compiled_at = 0.0

    def begin(self, calls: Sequence[int]) -> None:
        self._by_thread[threading.get_ident()] = ActiveRun(calls, time.monotonic())

    def end(self) -> None:
        del self._by_thread[threading.get_ident()]

    def all(self) -> list[ActiveRun]:
        return list(self._by_thread.copy().values())

    @property
    def compiled_at(self) -> float:
        """When a session was last opened, or infinity while one is being opened."""
        return math.inf if self._compiling else self._compiled_at

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Marks a block whose time and memory must not be blamed on any run."""
        self._compiling.add(threading.get_ident())
        try:
            yield
        finally:
            self._compiled_at = time.monotonic()
            self._compiling.discard(threading.get_ident())


active_runs = ActiveRuns()
