"""Ranks a graph's layers by how far rounding each one to INT8 moves the outputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..core.messages import CPU
from ..core.tensors import Array, Tensors
from .graphs import layers_of, write_graph
from .quantisation import LAYERS

# Each layer takes a run for each sample.
_SAMPLES = 3
_MIN_OPSET = 11
_MIN_IR_VERSION = 4


def rank_layers(
    model: onnx.ModelProto, samples: Sequence[Tensors], scratch: Path
) -> list[str]:
    """Their names, the most sensitive first."""
    if any(o.version < _MIN_OPSET and not o.domain for o in model.opset_import):
        model = onnx.version_converter.convert_version(model, _MIN_OPSET)
    layers = layers_of(model, LAYERS)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    facts = [(layer.name, layer.input[1], _channel_axis(layer)) for layer in layers]
    originals = {name: numpy_helper.to_array(weights[name]) for _, name, _ in facts}
    _add_switches(model, layers, originals)
    write_graph(model, path := scratch / "switched.onnx")
    session = onnxruntime.InferenceSession(path, providers=[CPU])
    switches = {_switch(name): np.array(False) for name, _, _ in facts}

    def run(changes: Tensors) -> list[list[Array]]:
        return [session.run(None, s | switches | changes) for s in samples[:_SAMPLES]]

    exact = run({})
    errors = {}
    for name, weight, axis in facts:
        found = run(
            {_switch(name): np.array(True), weight: _rounded(originals[weight], axis)}
        )
        errors[name] = sum(map(_relative_error, exact, found))
    return sorted(errors, key=errors.__getitem__, reverse=True)


def _add_switches(
    model: onnx.ModelProto, layers: list[NodeProto], weights: Tensors
) -> None:
    """A new input rounds each layer's activations, and its weights can be replaced."""
    graph = model.graph
    names = {layer.name for layer in layers}
    nodes = []
    for node in graph.node:
        if node.name in names:
            given = node.input[0]
            switch = _switch(node.name)
            parts = [f"{switch}.{part}" for part in ("steps", "scale", "zero")]
            node.input[0] = f"{switch}.chosen"
            rounded = f"{switch}.rounded"
            nodes += [
                helper.make_node("DynamicQuantizeLinear", [given], parts),
                helper.make_node("DequantizeLinear", parts, [rounded]),
                helper.make_node("Where", [switch, rounded, given], [node.input[0]]),
            ]
            graph.input.append(
                helper.make_tensor_value_info(switch, TensorProto.BOOL, [])
            )
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    graph.ClearField("node")
    graph.node.extend(nodes)
    for name in weights.keys() - {value.name for value in graph.input}:
        shape = weights[name].shape
        graph.input.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        )
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)


def _switch(layer: str) -> str:
    return f"{layer}.is_rounded"


def _channel_axis(layer: NodeProto) -> int:
    is_turned = any(a.name == "transB" and a.i for a in layer.attribute)
    return 0 if layer.op_type == "Conv" or is_turned else -1


def _rounded(weight: Array, axis: int) -> Array:
    others = tuple(a for a in range(weight.ndim) if a != axis % weight.ndim)
    step = np.abs(weight).max(others, keepdims=True) / 127 + np.finfo(np.float32).tiny
    return np.asarray(np.round(weight / step) * step, np.float32)


def _relative_error(exact: list[Array], found: list[Array]) -> float:
    return sum(
        float(np.linalg.norm(b - a) / (np.linalg.norm(a) + 1e-12))
        for a, b in zip(exact, found, strict=True)
        if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.shape == b.shape
    )
