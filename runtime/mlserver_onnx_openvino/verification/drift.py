"""Decides whether OpenVINO may serve a network that rounds at every layer.

Two providers can then differ by a tenth and more, and give other labels. That is
acceptable only to a user who has chosen OpenVINO, or has had `optimize` judge it.
"""

import platform
from pathlib import Path

import numpy as np
from onnx import TensorProto
from pydantic import BaseModel, ValidationError

from ..config.files import REPORT_FILE, read_text
from ..core.errors import LoadError
from ..core.messages import OPENVINO
from ..core.resources import cpu_name, has_vnni, integer_instructions
from ..graph import storage
from .request import VerifyRequest

# Without VNNI, the sum of two products can overflow if a weight is beyond this.
_SEVEN_BITS = 64


class _Machine(BaseModel):
    cpu: str
    # Stored reports of format version 1 may have only the CPU's name.
    instructions: list[str] | None = None

    def is_this_kind(self) -> bool:
        instructions = (None, integer_instructions())
        return self.cpu == cpu_name() and self.instructions in instructions


class _Winner(BaseModel):
    form: str
    provider: str
    size_bytes: int


class _Report(BaseModel):
    measured_on: _Machine
    winner: _Winner


def drift_reason(amount: str) -> str:
    return (
        f"it rounds at every layer, and OpenVINO's answers differ {amount}. To accept "
        f'that, set "providers": ["{OPENVINO}"]'
    )


def accepts_drift(request: VerifyRequest) -> bool:
    if request.tuning.accepts_drift:
        return True
    report = _report_on(request)
    return bool(
        report
        and report.winner.provider == OPENVINO
        and report.measured_on.is_this_kind()
    )


def refuse_overflow(
    request: VerifyRequest, stored: storage.StoredModel, folder: Path
) -> None:
    """A version that was judged with VNNI gives other answers on a CPU without."""
    report = _report_on(request)
    if not (report and "INT8" in report.winner.form) or (
        has_vnni() or platform.machine() != "x86_64"
    ):
        return
    for tensor in stored.model.graph.initializer:
        if tensor.data_type == TensorProto.INT8 and len(tensor.dims) > 1:
            values = storage.values_of(tensor, folder)
            assert values is not None
            if np.abs(values.astype(np.int16)).max(initial=0) > _SEVEN_BITS:
                raise LoadError(
                    f"`optimize` made this version on {report.measured_on.cpu:.100}, "
                    "and its INT8 can overflow on this CPU, which lacks VNNI. Run "
                    "`optimize` on the original again, on this kind of CPU"
                )


def _report_on(request: VerifyRequest) -> _Report | None:
    """Returns the report of `optimize`, if that wrote these very graphs."""
    try:
        report = _Report.model_validate_json(
            read_text(request.model.parent / REPORT_FILE)
        )
    except (FileNotFoundError, ValidationError, LoadError):
        return None
    graphs = request.parts or (request.model,)
    size = sum(f.stat().st_size for graph in graphs for f in storage.files_of(graph))
    return report if size == report.winner.size_bytes else None
