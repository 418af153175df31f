"""INT8 with ONNX Runtime's quantiser.

Dynamic quantisation finds the range of each activation during the run. Static
quantisation fixes the ranges beforehand, from samples.
"""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnxruntime.quantization import (
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

from ..core.errors import LoadError
from ..core.resources import has_vnni
from ..core.tensors import Tensors
from .graphs import layers_of, write_graph

LAYERS = ("Conv", "MatMul", "Gemm")
# Dynamic convolutions are slower than those in float.
_DYNAMIC_LAYERS = ("MatMul", "Gemm")
# Between convolutions, these would otherwise convert to float and back.
_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool", "Concat")
# Scales for each channel need this opset.
_LEAST_OPSET = 13


class _Feeder:
    """The quantiser's `CalibrationDataReader`."""

    def __init__(self, samples: Sequence[Tensors]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)


def quantise_dynamically(
    model: onnx.ModelProto, spared: Sequence[str], scratch: Path
) -> onnx.ModelProto:
    if not _chosen(model, _DYNAMIC_LAYERS, spared):
        raise LoadError("it has no matrix product with weights in float")
    write_graph(model, source := scratch / "source.onnx")
    quantize_dynamic(
        source,
        target := scratch / "quantised.onnx",
        op_types_to_quantize=list(_DYNAMIC_LAYERS),
        # The quantiser renames a Gemm as it turns it into a MatMul.
        nodes_to_exclude=[*spared, *(f"{name}_MatMul" for name in spared)],
        per_channel=True,
        reduce_range=not has_vnni(),
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    return _taken(target)


def quantise_statically(
    model: onnx.ModelProto,
    calibration: Sequence[Tensors],
    spared: Sequence[str],
    scratch: Path,
) -> onnx.ModelProto:
    if not (layers := _chosen(model, LAYERS, spared)):
        raise LoadError("it has no convolution or matrix product with weights in float")
    names = [node.name for node in layers]
    is_convolutional = any(node.op_type == "Conv" for node in layers) and not any(
        node.op_type == "MatMul" for node in layers[:-1]
    )
    if is_convolutional:
        names += (
            n.name for n in model.graph.node if n.op_type in _BETWEEN_CONVOLUTIONS
        )
    opset = next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
    if opset < _LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    write_graph(model, source := scratch / "source.onnx")
    quantize_static(
        source,
        target := scratch / "quantised.onnx",
        _Feeder(calibration),
        quant_format=QuantFormat.QDQ,
        op_types_to_quantize=[*LAYERS, *_BETWEEN_CONVOLUTIONS * is_convolutional],
        nodes_to_quantize=names,
        per_channel=True,
        reduce_range=not has_vnni(),
        activation_type=QuantType.QUInt8,
        use_external_data_format=True,
        extra_options={
            # One sample's outlier would otherwise set the range for all.
            "CalibMovingAverage": True,
            "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
        },
    )
    return _taken(target)


def _chosen(
    model: onnx.ModelProto, kinds: tuple[str, ...], spared: Sequence[str]
) -> list[onnx.NodeProto]:
    return [node for node in layers_of(model, kinds) if node.name not in spared]


def _taken(path: Path) -> onnx.ModelProto:
    """The quantiser would append to its data file when it writes the next graph."""
    model = onnx.load(path)
    path.with_suffix(".onnx.data").unlink(missing_ok=True)
    return model
