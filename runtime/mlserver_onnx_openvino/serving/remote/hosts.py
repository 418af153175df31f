"""The processes in which a `RemoteBackend` has its model run."""

import json
import socket
import subprocess
import sys
from typing import Protocol

from ...core.errors import LoadError
from ...core.processes import start_child
from .log_relay import levels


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
    """A `Host` that is started for the model, and killed after it."""

    is_own = True
    _process: subprocess.Popen[bytes] | None = None

    async def connect(self) -> socket.socket:
        try:
            near, far = socket.socketpair()
            with far:
                argument = {
                    "socket": far.fileno(),
                    "path": sys.path,
                    "levels": levels(),
                }
                self._process = start_child(
                    str(__package__), json.dumps(argument), pass_fds=[far.fileno()]
                )
        except OSError as error:
            raise LoadError(f"cannot start a process for the model: {error}") from None
        return near

    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else 0

    def release(self) -> None:
        if self._process:
            self._process.kill()
