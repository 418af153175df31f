"""Serve ONNX models on OpenVINO with MLServer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.errors import InvalidRequest
    from .core.tensors import TensorSpec
    from .model import OpenVINOModel
    from .pipelines.base import Pipeline
    from .repository import VersionedRepository

__all__ = [
    "InvalidRequest",
    "OpenVINOModel",
    "Pipeline",
    "TensorSpec",
    "VersionedRepository",
]

# Resolved on first use, so that the process that examines a model at each load starts
# without MLServer. Nothing is defined here: MLServer reloads this module often.
_HOMES = {
    "InvalidRequest": ".core.errors",
    "OpenVINOModel": ".model",
    "Pipeline": ".pipelines.base",
    "TensorSpec": ".core.tensors",
    "VersionedRepository": ".repository",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
