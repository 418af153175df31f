"""Has a model examined in a process of its own, where a crash costs nothing."""

import contextlib
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import LoadError
from ..engine.plan import Plan
from ..engine.tuning import Tuning
from ..engine.workspace import ORDER_FILE

VERDICT_FILE = "verdict.pickle"
_PATIENCE_SECONDS = 30 * 60


@dataclass(frozen=True)
class Order:
    model: Path
    tuning: Tuning
    # Shapes to use for generated inputs, by input name.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def examine(order: Order, folder: Path) -> Plan:
    """Write the model's prepared graphs into `folder`, and say how to serve them.

    Before each risky step, the child writes the verdict that holds should it die there.
    """
    (folder / ORDER_FILE).write_bytes(pickle.dumps(order))
    last_words = ""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child = subprocess.run(
            # -P keeps a module in the working folder from shadowing a library.
            [sys.executable, "-P", "-m", str(__package__), str(folder)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            # A Ctrl-C meant for the server must not look like a crash of the model.
            start_new_session=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        last_words = lines[-1] if lines else f"exit code {child.returncode}"
    try:
        verdict: Plan | LoadError = pickle.loads((folder / VERDICT_FILE).read_bytes())
    except FileNotFoundError:
        raise LoadError(
            f"the process that reads {order.model} died ({last_words or 'timed out'}): "
            "the file is corrupt, or memory ran out"
        ) from None
    if isinstance(verdict, LoadError):
        raise verdict
    return verdict
