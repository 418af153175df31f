"""Starts and ends the process of a model or of a front end, from the server."""

import asyncio
import json
import logging
import signal
import socket
import sys
import time

from ..core.errors import LoadError
from ..core.processes import start_child
from .handover import Handover
from .log_relay import levels

# A process's socket closes a moment before its exit code can be read.
_EXIT_SECONDS = 2


class ChildProcess:
    """Starts `module` when it is made. That gets the other ends from `enter_child`."""

    def __init__(self, module: str, *descriptors: int) -> None:
        try:
            self.socket, far = socket.socketpair()
            near, door = socket.socketpair()
            self.handover = Handover(near)
            with far, door:
                ends = [far.fileno(), door.fileno()]
                given = json.dumps({"ends": ends, "path": sys.path, "levels": levels()})
                self.child = start_child(module, given, pass_fds=[*ends, *descriptors])
        except OSError as error:
            raise LoadError(f"cannot start a process: {error}") from None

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
        self.handover.close()


def enter_child() -> tuple[socket.socket, Handover]:
    """The first step of a `ChildProcess`'s module, after `become_child`."""
    # A service manager signals all our processes, and this one is needed for the drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    given = json.loads(sys.argv[1])
    # A pipeline can import here what it could import in the server.
    sys.path[:] = given["path"]
    for name, level in given["levels"].items():
        logging.getLogger(name).setLevel(level)
    end, door = (socket.socket(fileno=descriptor) for descriptor in given["ends"])
    end.set_inheritable(False)
    door.set_inheritable(False)
    return end, Handover(door)
