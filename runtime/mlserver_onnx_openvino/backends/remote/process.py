"""Starts and ends the process of a model, from the server."""

import asyncio
import contextlib
import json
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable

from ...core.errors import LoadError
from ...core.processes import start_child
from .log_relay import levels

# A process's socket closes a moment before its exit code can be read.
_EXIT_SECONDS = 2


class ModelProcess:
    """Starts when it is made. An `RpcServer` is at the other end of `socket`."""

    def __init__(self) -> None:
        try:
            self.socket, far = socket.socketpair()
            with far:
                given = {"socket": far.fileno(), "path": sys.path, "levels": levels()}
                self.child = start_child(
                    str(__package__), json.dumps(given), pass_fds=[far.fileno()]
                )
        except OSError as error:
            raise LoadError(f"cannot start a process for the model: {error}") from None

    async def exit_code(self) -> int | None:
        """None if the process still lives after a moment."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.child.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        return self.child.returncode

    async def kill(self) -> None:
        self.child.kill()
        await self.exit_code()
        self.socket.close()


@contextlib.asynccontextmanager
async def head_start(count: int) -> AsyncIterator[Callable[[], ModelProcess]]:
    """A source of processes, of which `count` start now and so are ready sooner."""
    spares = [ModelProcess() for _ in range(count)]
    try:
        yield lambda: spares.pop() if spares else ModelProcess()
    finally:
        while spares:
            await spares.pop().kill()
