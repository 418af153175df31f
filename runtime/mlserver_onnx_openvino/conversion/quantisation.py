"""INT8 with ONNX Runtime's quantiser.

Dynamic quantisation finds the range of each activation during the run. Static
quantisation fixes the ranges beforehand, from samples.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnxruntime.quantization import (
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

from ..core.errors import LoadError
from ..core.resources import has_vnni
from ..core.tensors import Tensors
from ..graph.index import Index
from ..graph.protos import opset_of
from .graphs import layers_of, write_graph

LAYERS = ("Conv", "MatMul", "Gemm")
# Dynamic convolutions are slower than those in float.
_DYNAMIC_LAYERS = ("MatMul", "Gemm")
# The additions between convolutions would otherwise convert to float and back.
_BETWEEN_CONVOLUTIONS = ("Add",)
# Scales for each channel need this opset.
_MIN_OPSET = 13


class _Feeder:
    """The quantiser's `CalibrationDataReader`."""

    def __init__(self, samples: Sequence[Tensors]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)


def quantise_dynamically(
    model: onnx.ModelProto, spared: Sequence[str], scratch: Path
) -> onnx.ModelProto:
    if not (_chosen(model, _DYNAMIC_LAYERS, spared) and _is_mostly_products(model)):
        raise LoadError("matrix products in float have too few of its weights")
    source = scratch / "source.onnx"
    target = scratch / "quantised.onnx"
    write_graph(model, source)
    quantize_dynamic(
        source,
        target,
        op_types_to_quantize=list(_DYNAMIC_LAYERS),
        # The quantiser renames a Gemm as it turns it into a MatMul.
        nodes_to_exclude=[*spared, *(f"{name}_MatMul" for name in spared)],
        per_channel=True,
        reduce_range=not has_vnni(),
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    return _with_single_zero_points(_load_and_remove(target))


def quantise_statically(
    model: onnx.ModelProto,
    calibration: Sequence[Tensors],
    spared: Sequence[str],
    scratch: Path,
) -> onnx.ModelProto:
    if not (layers := _chosen(model, LAYERS, spared)):
        raise LoadError("it has no convolution or matrix product with weights in float")
    has_convolutions = any(node.op_type == "Conv" for node in layers)
    if has_convolutions and not _is_mostly_products(model):
        feeding = _feeding(model, spared)
        layers += (
            node
            for node in model.graph.node
            if node.op_type in _BETWEEN_CONVOLUTIONS and node.name not in feeding
        )
    kinds = list({node.op_type for node in layers})
    names = [node.name for node in layers]
    if opset_of(model) < _MIN_OPSET:
        model = onnx.version_converter.convert_version(model, _MIN_OPSET)
    source = scratch / "source.onnx"
    target = scratch / "quantised.onnx"
    write_graph(model, source)
    quantize_static(
        source,
        target,
        _Feeder(calibration),
        quant_format=QuantFormat.QDQ,
        op_types_to_quantize=kinds,
        nodes_to_quantize=names,
        per_channel=True,
        reduce_range=not has_vnni(),
        activation_type=QuantType.QUInt8,
        use_external_data_format=True,
        extra_options={
            # One sample's outlier would otherwise set the range for all.
            "CalibMovingAverage": True,
            # A result is rounded only by the node that takes it, if that is in INT8.
            "OpTypesToExcludeOutputQuantization": kinds,
        },
    )
    return _with_float_inputs(_load_and_remove(target), spared)


def _with_single_zero_points(model: onnx.ModelProto) -> onnx.ModelProto:
    """Merges the columns' zero points, which are all 0, for a faster kernel."""
    names = {
        name
        for node in model.graph.node
        if node.op_type == "MatMulInteger"
        for name in node.input[3:]
    }
    for tensor in (each for each in model.graph.initializer if each.name in names):
        if not (points := numpy_helper.to_array(tensor)).any():
            tensor.CopyFrom(numpy_helper.from_array(points.flat[0], tensor.name))
    return model


def _is_mostly_products(model: onnx.ModelProto) -> bool:
    """Returns whether matrix products have more of the weights than convolutions do."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    products, convolutions = (
        sum(sizes[node.input[1]] for node in layers_of(model, kinds))
        for kinds in (_DYNAMIC_LAYERS, ("Conv",))
    )
    return products > convolutions


def _feeding(model: onnx.ModelProto, spared: Sequence[str]) -> set[str]:
    """Returns the nodes that feed the spared layers, past any activation."""
    producers = Index(model.graph).producers
    names = set()
    for layer in (node for node in model.graph.node if node.name in spared):
        producer = producers.get(layer.input[0])
        if producer and producer.op_type in ("Relu", "Clip"):
            producer = producers.get(producer.input[0])
        if producer:
            names.add(producer.name)
    return names


def _with_float_inputs(
    model: onnx.ModelProto, spared: Sequence[str]
) -> onnx.ModelProto:
    """The quantiser rounds a tensor for all its users, even the spared ones."""
    producers = Index(model.graph).producers
    for layer in (node for node in model.graph.node if node.name in spared):
        last = producers.get(layer.input[0])
        if last and last.op_type == "DequantizeLinear" and last.input[0] in producers:
            layer.input[0] = producers[last.input[0]].input[0]
    return model


def _chosen(
    model: onnx.ModelProto, kinds: tuple[str, ...], spared: Sequence[str]
) -> list[onnx.NodeProto]:
    return [node for node in layers_of(model, kinds) if node.name not in spared]


def _load_and_remove(path: Path) -> onnx.ModelProto:
    """The quantiser would append to its data file when it writes the next graph."""
    model = onnx.load(path)
    path.with_suffix(".onnx.data").unlink(missing_ok=True)
    return model
