"""The processes in which a `RemoteBackend` has its model run."""

import asyncio
import contextlib
import json
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from ...core.errors import LoadError
from ...core.processes import start_child
from .log_relay import levels

# A process's socket closes a moment before its exit code can be read.
_EXIT_SECONDS = 2


class Host(Protocol):
    """One process, for one life of a model in it. Used on the event loop."""

    # Whether the process does nothing but run this model, so that it may be killed.
    is_own: bool

    async def connect(self) -> socket.socket:
        """A socket that has an `RpcServer` at its other end."""

    def exit_code(self) -> int | None:
        """None while the process lives. A negative code is that of a signal."""

    def release(self) -> None:
        """The model has no more use for the process."""


class OwnProcess:
    """A `Host` that starts when it is made, and is killed after the model."""

    is_own = True

    def __init__(self) -> None:
        try:
            self._end, far = socket.socketpair()
            with far:
                given = {"socket": far.fileno(), "path": sys.path, "levels": levels()}
                self._process = start_child(
                    str(__package__), json.dumps(given), pass_fds=[far.fileno()]
                )
        except OSError as error:
            raise LoadError(f"cannot start a process for the model: {error}") from None

    async def connect(self) -> socket.socket:
        return self._end

    def exit_code(self) -> int | None:
        return self._process.poll()

    def release(self) -> None:
        self._process.kill()


@contextlib.asynccontextmanager
async def head_start(count: int) -> AsyncIterator[Callable[[], Host]]:
    """A source of processes, of which `count` start now and so are ready sooner."""
    spares = [OwnProcess() for _ in range(count)]
    try:
        yield lambda: spares.pop() if spares else OwnProcess()
    finally:
        while spares:
            spares[-1].release()
            await wait_for_exit(spares.pop())


async def wait_for_exit(host: Host) -> int | None:
    """The exit code, or None if the process still lives after a moment."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while (code := host.exit_code()) is None and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    return code
