"""Starts the process that verifies a model, so a crash cannot harm the server."""

import contextlib
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import LoadError
from ..engine.engine import Engine
from ..engine.plan import ExecutionPlan
from ..engine.tuning import Tuning
from ..engine.workspace import Workspace

REQUEST_FILE, RESULT_FILE = "request.pickle", "result.pickle"
_TIMEOUT_SECONDS = 30 * 60


@dataclass(frozen=True)
class VerifyRequest:
    model: Path
    tuning: Tuning
    # Shapes to use for generated inputs, by input name.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def open_engine(name: str, model: Path, tuning: Tuning) -> Engine:
    """Verify a model and open its sessions. This blocks for seconds or more."""
    workspace = Workspace()
    try:
        plan = verify(VerifyRequest(model, tuning), workspace.path)
        return Engine(name, plan, tuning, workspace)
    except BaseException:
        workspace.close()
        raise


def verify(request: VerifyRequest, folder: Path) -> ExecutionPlan:
    """Write the model's prepared graphs into `folder`, and say how to serve them.

    Before each risky step, the child writes the result that holds should it die there.
    """
    (folder / REQUEST_FILE).write_bytes(pickle.dumps(request))
    last_error = ""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child = subprocess.run(
            # -P keeps a module in the working folder from shadowing a library.
            [sys.executable, "-P", "-m", str(__package__), str(folder)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            # A Ctrl-C meant for the server must not look like a crash of the model.
            start_new_session=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        last_error = lines[-1] if lines else f"exit code {child.returncode}"
    try:
        result: ExecutionPlan | LoadError = pickle.loads(
            (folder / RESULT_FILE).read_bytes()
        )
    except FileNotFoundError:
        raise LoadError(
            f"the process that reads {request.model} died "
            f"({last_error or 'timed out'}): the file is corrupt, or memory ran out"
        ) from None
    if isinstance(result, LoadError):
        raise result
    return result
