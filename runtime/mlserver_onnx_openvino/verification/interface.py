"""A graph's inputs and outputs, brought into a form that V2 and OpenVINO can carry."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from np_gzip_core.tensors import DTYPES, datatype_name

from ..core.errors import LoadError
from ..core.tensors import Signature, TensorSpec
from .graph import attribute, bodies, graphs, infer, replace_nodes, shape_of

# The element types for which V2 has a datatype.
_CARRIED = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES.values()}
# What converters write for a free dimension that has no name.
_NAMELESS = {"?", "None", "-1", "unk"}
# Before this version, each initializer had to be listed among the inputs.
_IR_WITH_PLAIN_INITIALIZERS = 4


def replace_zipmaps(model: onnx.ModelProto) -> tuple[str, ...]:
    """Turn ZipMap's maps back into a tensor. Returns its columns' labels."""
    labels: tuple[str, ...] = ()
    outputs = {value.name: value for value in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs:
            texts = [
                text.decode() for text in attribute(node, "classlabels_strings", [])
            ]
            labels = tuple(texts or map(str, attribute(node, "classlabels_int64s", [])))
            tensor = helper.make_tensor_type_proto(
                TensorProto.FLOAT, [None, len(labels)]
            )
            outputs[node.output[0]].type.CopyFrom(tensor)
            node.CopyFrom(
                helper.make_node("Identity", node.input, node.output, node.name)
            )
    if labels and all(
        opset.domain not in ("", "ai.onnx") for opset in model.opset_import
    ):
        model.opset_import.append(helper.make_opsetid("", 13))
    return labels


def read_signature(model: onnx.ModelProto) -> tuple[Signature, list[str]]:
    """Returns the signature and any warnings.

    Initializers are removed from the inputs, and types that V2 lacks from the outputs.
    """
    graph = model.graph
    initializers = {tensor.name for tensor in graph.initializer}
    _keep(
        graph.input, [value for value in graph.input if value.name not in initializers]
    )
    model.ir_version = max(model.ir_version, _IR_WITH_PLAIN_INITIALIZERS)
    for value in graph.input:
        if not _is_carried(value):
            raise LoadError(
                f"input {_describe(value)}: export the model with another type"
            )
    inferred = {value.name: value for value in infer(model).graph.output}
    lost = [_describe(value) for value in inferred.values() if not _is_carried(value)]
    if len(lost) == len(inferred):
        raise LoadError(f"output {lost[0]}: export the model with another type")
    _keep(graph.output, [v for v in graph.output if _is_carried(inferred[v.name])])
    signature = Signature(
        tuple(_spec(value) for value in graph.input),
        tuple(_spec(value) for value in inferred.values() if _is_carried(value)),
    )
    return signature, [f"output {description}, and is left out" for description in lost]


def strip_unused(model: onnx.ModelProto) -> None:
    """OpenVINO drops an input that it does not need, and binds the rest by position."""
    graph = model.graph
    shapes = {value.name: shape_of(value) for value in graph.input}
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            continue
        if node.op_type in ("Shape", "Size"):
            _fold(node, shapes.get(node.input[0]))
        kept.append(node)
        needed.update(node.input)
        for inner in (nested for body in bodies(node) for nested in graphs(body)):
            needed.update(name for user in inner.node for name in user.input)
            needed.update(value.name for value in inner.output)
    replace_nodes(graph, kept[::-1])
    _keep(graph.input, [value for value in graph.input if value.name in needed])


def _fold(node: onnx.NodeProto, shape: tuple[int | None, ...] | None) -> None:
    sizes = [size for size in shape or () if size is not None]
    if shape is None or len(sizes) < len(shape):
        return
    part = sizes[attribute(node, "start", 0) : attribute(node, "end")]
    value = np.array(part if node.op_type == "Shape" else math.prod(sizes), np.int64)
    constant = numpy_helper.from_array(value)
    node.CopyFrom(
        helper.make_node("Constant", [], node.output, node.name, value=constant)
    )


def _keep(values: Any, kept: list[onnx.ValueInfoProto]) -> None:
    copies = onnx.GraphProto(input=kept)
    del values[:]
    values.extend(copies.input)


def _is_carried(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in _CARRIED


def _describe(value: onnx.ValueInfoProto) -> str:
    kind = value.type.WhichOneof("value") or "no type"
    if kind == "tensor_type":
        kind = TensorProto.DataType.Name(value.type.tensor_type.elem_type)
    return (
        f"{value.name!r} is of type {kind.removesuffix('_type')}, which V2 cannot carry"
    )


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor, shape = value.type.tensor_type, shape_of(value)
    return TensorSpec(
        value.name,
        datatype_name(helper.tensor_dtype_to_np_dtype(tensor.elem_type)),
        None
        if shape is None
        else tuple(-1 if size is None else size for size in shape),
        dimension_names=tuple(
            "" if dim.dim_param in _NAMELESS else dim.dim_param
            for dim in tensor.shape.dim
        ),
    )
