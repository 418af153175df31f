"""The model's side of the process in `espeak_worker.py`."""

import socket
import subprocess
import threading
import weakref
from multiprocessing.connection import Connection

from ...core.errors import LoadError, RequestError
from ...core.processes import start_child


class Espeak:
    """Any thread may use it. The constructor raises `LoadError` without espeak-ng."""

    def __init__(self, voice: str) -> None:
        self._voice = voice
        self._lock = threading.Lock()
        self._start()

    def clauses(self, text: bytes) -> list[tuple[str, int]]:
        """Returns each clause's phonemes, and how many bytes were read by its end."""
        with self._lock:
            # The process may have been lost before this text, so that gets a new one.
            for _ in range(2):
                try:
                    if not self._stop.alive:
                        self._start()
                    self._connection.send(text)
                    clauses: list[tuple[str, int]] = self._connection.recv()
                    return clauses
                except (EOFError, OSError, LoadError):
                    self._stop()
        raise RequestError("espeak-ng failed on this text")

    def _start(self) -> None:
        own_end, other_end = socket.socketpair()
        with other_end:
            self._process = start_child(
                f"{__package__}.espeak_worker",
                str(other_end.fileno()),
                self._voice,
                pass_fds=[other_end.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self._connection = Connection(own_end.detach())
        self._stop = weakref.finalize(self, _stop, self._process, self._connection)
        try:
            problem = self._connection.recv()
        except EOFError:
            problem = "espeak-ng crashed as it started: install it again"
        if problem:
            self._stop()
            raise LoadError(problem)


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()
