"""Starts the processes in which models run."""

import contextlib
from collections.abc import AsyncIterator, Callable

from ...ipc.process import ChildProcess


def start_model_process() -> ChildProcess:
    return ChildProcess(str(__package__))


@contextlib.asynccontextmanager
async def prestarted(count: int) -> AsyncIterator[Callable[[], ChildProcess]]:
    """Yields a function that returns a model process.

    The first `count` processes start now, so their imports overlap with verification.
    """
    spares = [start_model_process() for _ in range(count)]
    try:
        yield lambda: spares.pop() if spares else start_model_process()
    finally:
        while spares:
            await spares.pop().kill()
