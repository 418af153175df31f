"""Calls a function in a child process, so that a crash in it cannot harm the caller."""

import contextlib
import math
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from .errors import LoadError
from .processes import become_child, describe_exit, start_child
from .progress import Status

_ARGUMENT_FILE = "argument.pickle"
RESULT_FILE = "result.pickle"
_STATUS_FILE = "status"
_CANCEL_POLL_SECONDS = 0.05
# A process raises these by its own fault. Any other signal came from outside.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def call_in_child(
    function: str,
    argument: object,
    folder: Path,
    what: str,
    cancelled: threading.Event | None = None,
    seconds: float = math.inf,
) -> Any:
    """Returns `function(argument, folder)`, or raises its `LoadError`. This blocks.

    `function` is a `module:name`, so that only the child imports it. `what` names the
    work in errors. Another thread may set `cancelled`, to kill the child. After
    `seconds`, this raises `TimeoutExpired`.
    """
    (folder / _ARGUMENT_FILE).write_bytes(pickle.dumps(argument))
    result_file = folder / RESULT_FILE
    # A kill from outside says nothing about the work, so the child gets a second try.
    for _ in range(2):
        result_file.unlink(missing_ok=True)
        code, last_line = run_child(function, folder, cancelled, seconds)
        if code >= 0 or -code in _CRASHES:
            break
    else:
        raise LoadError(
            f"the process for {what} was killed twice, by signal {-code}. If memory "
            "ran out, allow more. Then try again"
        )
    if not result_file.exists():
        raise LoadError(
            f"the process for {what} {describe_exit(code)} ({last_line or 'no output'})"
            ": the file is corrupt, or memory ran out"
        )
    result = pickle.loads(result_file.read_bytes())
    result_file.unlink()
    (folder / _ARGUMENT_FILE).unlink()
    (folder / _STATUS_FILE).unlink(missing_ok=True)
    if isinstance(result, LoadError):
        raise result
    return result


def record(folder: Path, result: object) -> None:
    """Stores the result that applies if the child crashes in its next step."""
    draft = folder / "draft"
    draft.write_bytes(pickle.dumps(result))
    draft.replace(folder / RESULT_FILE)


def report_status(folder: Path, done: float, step: str = "") -> None:
    """In the child, notes how far it is. `done` is from 0 to 1."""
    with contextlib.suppress(OSError):
        draft = folder / "draft"
        draft.write_text(f"{done} {step}")
        draft.replace(folder / _STATUS_FILE)


def status_of_child(folder: Path) -> Status:
    try:
        done, _, step = (folder / _STATUS_FILE).read_text().partition(" ")
    except OSError:
        return Status()
    return Status(float(done), step)


def run_child(
    function: str, folder: Path, cancelled: threading.Event | None, seconds: float
) -> tuple[int, str]:
    """Returns the child's exit code, and the last line of its error output."""
    deadline = time.monotonic() + seconds
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with start_child(__name__, function, str(folder), **streams) as child:
        try:
            while not (cancelled and cancelled.is_set()):
                try:
                    _, errors = child.communicate(timeout=_CANCEL_POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    if time.monotonic() > deadline:
                        raise
                else:
                    text = errors.decode(errors="replace").strip()
                    return child.returncode, text.rpartition("\n")[2]
        finally:
            child.kill()
    raise LoadError("the load was cancelled")


def answer(function: str, folder: Path) -> None:
    """Runs the function in the child. This is the other side of `call_in_child`."""
    argument = pickle.loads((folder / _ARGUMENT_FILE).read_bytes())
    try:
        record(folder, pkgutil.resolve_name(function)(argument, folder))
    except LoadError as error:
        record(folder, error)


if __name__ == "__main__":
    become_child()
    answer(sys.argv[1], Path(sys.argv[2]))
