"""Starts the process that verifies a model, so a crash cannot harm the server."""

import pickle
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ..core import processes
from ..core.errors import LoadError
from ..core.messages import CPU
from ..core.processes import Exit
from ..engine.plan import ExecutionPlan
from ..engine.tuning import Tuning

REQUEST_FILE, RESULT_FILE = "request.pickle", "result.pickle"
_TIMEOUT_SECONDS = 30 * 60
# A process raises these by its own fault. Any other signal came from outside.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


@dataclass(frozen=True)
class VerifyRequest:
    model: Path
    tuning: Tuning
    # Shapes to use for generated inputs, by input name.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Why OpenVINO is not to be tried.
    fallback_reason: str | None = None
    # Whether the model is to generate text. `found` tries any graph with a KV cache.
    generation: Literal["never", "found", "required"] = "never"
    # As `ModelFiles.parts`.
    parts: tuple[Path, ...] = ()
    # How many tokens a model that generates has positions for, by its config.json.
    positions: int | None = None


class OpenVINOCrashed(LoadError):
    """The result of a child that died while it had an OpenVINO session in use."""


def record(folder: Path, result: ExecutionPlan | LoadError) -> None:
    """Before a risky step, the child says here what holds if the step crashes it."""
    draft = folder / "draft"
    draft.write_bytes(pickle.dumps(result))
    draft.replace(folder / RESULT_FILE)


def expect_cpu_crash(request: VerifyRequest, folder: Path) -> None:
    error = LoadError(
        f"ONNX Runtime's CPU provider crashed on generated requests for "
        f"{request.model}. A real one could end the server, so it is not served"
    )
    record(folder, error)


def run_child(folder: Path, cancelled: threading.Event | None = None) -> Exit:
    return processes.run_child(str(__package__), folder, cancelled, _TIMEOUT_SECONDS)


def verify(
    request: VerifyRequest, folder: Path, run_child: Callable[[Path], Exit] = run_child
) -> ExecutionPlan:
    """Write the model's prepared graphs into `folder`, and say how to serve them."""
    try:
        return _result_of(request, folder, run_child)
    except OpenVINOCrashed as crash:
        # That session ran some nodes on the CPU provider, so the fault may be its own.
        alone = replace(request, fallback_reason=str(crash))
        return _result_of(alone, folder, run_child)


def _result_of(
    request: VerifyRequest, folder: Path, run_child: Callable[[Path], Exit]
) -> ExecutionPlan:
    (folder / REQUEST_FILE).write_bytes(pickle.dumps(request))
    result_file = folder / RESULT_FILE
    # Being killed says nothing about the model, so that earns it a second try.
    for _ in range(2):
        result_file.unlink(missing_ok=True)
        try:
            ended = run_child(folder)
        except subprocess.TimeoutExpired:
            raise LoadError(
                f"verifying {request.model} timed out after {_TIMEOUT_SECONDS} s. Load "
                f'it again, or set "providers": ["{CPU}"] to do without OpenVINO'
            ) from None
        if ended.code >= 0 or -ended.code in _CRASHES:
            break
    else:
        raise LoadError(
            f"the process that verifies {request.model} was killed twice, by signal "
            f"{-ended.code}. If memory ran out, allow more. Then load the model again"
        )
    if not result_file.exists():
        cause = ended.last_line or f"exit code {ended.code}"
        raise LoadError(
            f"the process that reads {request.model} died ({cause}): the file is "
            "corrupt, or memory ran out"
        )
    result: ExecutionPlan | LoadError = pickle.loads(result_file.read_bytes())
    if isinstance(result, LoadError):
        raise result
    return result
