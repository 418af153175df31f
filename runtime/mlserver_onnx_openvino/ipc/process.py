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
    """Starts `module` in a child process.

    The module gets its sockets from `enter_child`.
    """

    def __init__(self, module: str, *descriptors: int) -> None:
        try:
            self.socket, child_socket = socket.socketpair()
            handover_socket, child_handover = socket.socketpair()
            self.handover = Handover(handover_socket)
            with child_socket, child_handover:
                ends = [child_socket.fileno(), child_handover.fileno()]
                settings = json.dumps(
                    {"ends": ends, "path": sys.path, "levels": levels()}
                )
                self.child = start_child(
                    module, settings, pass_fds=[*ends, *descriptors]
                )
        except OSError as error:
            raise LoadError(f"cannot start a process: {error}") from None

    async def exit_code(self) -> int | None:
        """Returns None if the process is still alive after a short wait."""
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
    """Returns the child's sockets. Its module calls this right after `become_child`."""
    # A service manager signals all our processes, but this one is needed until the
    # server has drained.
    signal.signal(signal.SIGTERM, lambda *_: None)
    settings = json.loads(sys.argv[1])
    # A pipeline can import here what it could import in the server.
    sys.path[:] = settings["path"]
    for name, level in settings["levels"].items():
        logging.getLogger(name).setLevel(level)
    end, handover_socket = (
        socket.socket(fileno=descriptor) for descriptor in settings["ends"]
    )
    end.set_inheritable(False)
    handover_socket.set_inheritable(False)
    return end, Handover(handover_socket)
