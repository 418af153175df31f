"""The request to the verifying process, and its answer if it crashes."""

from dataclasses import dataclass, field
from pathlib import Path

from ..core.child import record
from ..core.errors import LoadError
from ..engine.tuning import Tuning


@dataclass(frozen=True)
class VerifyRequest:
    model: Path
    tuning: Tuning
    # Shapes to use for generated inputs, by input name.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Why OpenVINO is not to be tried.
    fallback_reason: str | None = None
    # These are all the graphs of a model that has several.
    parts: tuple[Path, ...] = ()


class OpenVINOCrashed(LoadError):
    """The result of a child that died while it had an OpenVINO session in use."""


def expect_cpu_crash(request: VerifyRequest, folder: Path) -> None:
    error = LoadError(
        f"ONNX Runtime's CPU provider crashed on generated requests for "
        f"{request.model}. A real one could end the server, so it is not served"
    )
    record(folder, error)
