"""ONNX Runtime sessions, the guards around them, and a single run of a model."""

from .installation import why_openvino_is_missing

try:
    from onnxruntime import InferenceSession  # noqa: F401 (this is only a check)
except ImportError as error:
    raise ImportError(f"{error}: {why_openvino_is_missing()}") from None
