"""Serve ONNX models on OpenVINO with MLServer."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.errors import InvalidRequest
    from .core.tensors import TensorSpec
    from .model import OpenVINOModel
    from .repository import VersionedRepository
    from .tasks.custom.pipeline import Pipeline

# Newer releases of ONNX Runtime report their use to Microsoft. They read this variable
# when they are imported, and our child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InvalidRequest",
    "OpenVINOModel",
    "Pipeline",
    "TensorSpec",
    "VersionedRepository",
]

# The exports are imported on first use, so that the process that verifies a model can
# start without MLServer. No class is defined here, as MLServer reloads this module.
_MODULES = {
    "InvalidRequest": ".core.errors",
    "OpenVINOModel": ".model",
    "Pipeline": ".tasks.custom.pipeline",
    "TensorSpec": ".core.tensors",
    "VersionedRepository": ".repository",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
