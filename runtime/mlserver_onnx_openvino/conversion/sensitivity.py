"""Ranks a graph's layers by how far rounding each one to INT8 moves the outputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..core.messages import CPU
from ..core.tensors import Array, Tensors
from ..graph.editing import Additions, rewrite
from ..graph.protos import attribute, opset_of
from .graphs import layers_of, write_graph
from .quantisation import LAYERS

# Each layer takes a run for each sample.
_SAMPLES = 3
_MIN_OPSET = 11
_MIN_IR_VERSION = 4


def rank_layers(
    model: onnx.ModelProto, samples: Sequence[Tensors], scratch: Path
) -> list[str]:
    """Returns the names of the layers, the most sensitive first."""
    if opset_of(model) < _MIN_OPSET:
        model = onnx.version_converter.convert_version(model, _MIN_OPSET)
    layers = layers_of(model, LAYERS)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    facts = [(layer.name, layer.input[1], _channel_axis(layer)) for layer in layers]
    originals = {name: numpy_helper.to_array(weights[name]) for _, name, _ in facts}
    _add_switches(model, layers, originals)
    path = scratch / "switched.onnx"
    write_graph(model, path)
    session = onnxruntime.InferenceSession(path, providers=[CPU])
    switches = {_switch(name): np.array(False) for name, _, _ in facts}

    def run(changes: Tensors) -> list[list[Array]]:
        return [session.run(None, s | switches | changes) for s in samples[:_SAMPLES]]

    exact = run({})
    errors = {}
    for name, weight, axis in facts:
        rounded = run(
            {_switch(name): np.array(True), weight: _rounded(originals[weight], axis)}
        )
        errors[name] = sum(map(_relative_error, exact, rounded))
    return sorted(errors, key=errors.__getitem__, reverse=True)


def _add_switches(
    model: onnx.ModelProto, layers: list[NodeProto], weights: Tensors
) -> None:
    """A new input rounds each layer's activations, and its weights can be replaced."""
    graph = model.graph
    names = {layer.name for layer in layers}

    def add_switch(node: NodeProto, add: Additions) -> None:
        if node.name not in names:
            return
        switch = _switch(node.name)
        graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
        parts = [add.name() for _ in range(3)]
        add.op("DynamicQuantizeLinear", node.input[0], outputs=parts)
        rounded = add.op("DequantizeLinear", *parts)
        node.input[0] = add.op("Where", switch, rounded, node.input[0])

    rewrite(graph, opset_of(model), add_switch)
    for name in weights.keys() - {value.name for value in graph.input}:
        shape = weights[name].shape
        graph.input.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        )
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)


def _switch(layer: str) -> str:
    return f"{layer}.is_rounded"


def _channel_axis(layer: NodeProto) -> int:
    is_transposed = attribute(layer, "transB", 0)
    return 0 if layer.op_type == "Conv" or is_transposed else -1


def _rounded(weight: Array, axis: int) -> Array:
    others = tuple(a for a in range(weight.ndim) if a != axis % weight.ndim)
    step = np.abs(weight).max(others, keepdims=True) / 127 + np.finfo(np.float32).tiny
    return np.asarray(np.round(weight / step) * step, np.float32)


def _relative_error(exact: list[Array], rounded: list[Array]) -> float:
    return sum(
        float(np.linalg.norm(b - a) / (np.linalg.norm(a) + 1e-12))
        for a, b in zip(exact, rounded, strict=True)
        if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.shape == b.shape
    )
