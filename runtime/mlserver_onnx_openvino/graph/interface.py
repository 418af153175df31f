"""Adapts a graph's inputs and outputs to what V2 and OpenVINO can carry."""

import math
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from np_gzip_core.tensors import DTYPES, datatype_name

from ..core.errors import LoadError
from ..core.tensors import Signature, TensorSpec
from ..engine.sessions import ALIAS
from .editing import become, remove_unused_nodes, unique_name
from .inference import infer
from .protos import assign, attribute, graphs, shape_of, tensor_type

# The element types for which V2 has a datatype.
_CARRIED = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES.values()}
# Converters write these for a free dimension that has no name.
_NAMELESS = {"?", "None", "-1", "unk"}
# Before this version, each initializer had to be listed among the inputs.
_IR_WITH_PLAIN_INITIALIZERS = 4


def replace_zipmaps(model: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """Turn each ZipMap's maps back into a tensor. Returns each one's column labels."""
    labels = {}
    outputs = {value.name: value for value in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "ZipMap" and (name := node.output[0]) in outputs:
            texts = [
                text.decode() for text in attribute(node, "classlabels_strings", [])
            ]
            numbers = map(str, attribute(node, "classlabels_int64s", []))
            labels[name] = tuple(texts or numbers)
            outputs[name].type.CopyFrom(
                helper.make_tensor_type_proto(
                    TensorProto.FLOAT, [None, len(labels[name])]
                )
            )
            become(node, "Identity", *node.input)
    return labels


def read_signature(model: onnx.ModelProto) -> tuple[Signature, list[str]]:
    """Returns the signature and any warnings.

    Outputs of types that V2 lacks are removed from the model, and so are the inputs
    that have a default and that no caller can replace.
    """
    graph = model.graph
    defaults = {tensor.name for tensor in graph.initializer}
    can_replace = model.ir_version >= _IR_WITH_PLAIN_INITIALIZERS
    model.ir_version = max(model.ir_version, _IR_WITH_PLAIN_INITIALIZERS)
    assign(
        graph.input,
        [
            value
            for value in graph.input
            if value.name not in defaults or (can_replace and _is_carried(value))
        ],
    )
    required = []
    optional = []
    for value in graph.input:
        if value.name in defaults or value.type.HasField("optional_type"):
            if tensor_type(value).elem_type in _CARRIED:
                optional.append(_spec(value))
        elif _is_carried(value):
            required.append(_spec(value))
        else:
            raise LoadError(
                f"input {_describe(value)}: export the model with another type"
            )
    inferred = {value.name: value for value in infer(model).graph.output}
    lost = [_describe(value) for value in inferred.values() if not _is_carried(value)]
    if len(lost) == len(inferred):
        raise LoadError(f"output {lost[0]}: export the model with another type")
    declared = {value.name: value for value in graph.output}
    assign(graph.output, [v for n, v in declared.items() if _is_carried(inferred[n])])
    signature = Signature(
        tuple(required),
        tuple(_spec(value) for value in inferred.values() if _is_carried(value)),
        tuple(optional),
        enforces_dimension_names=False,
    )
    return signature, [f"output {description}, and is left out" for description in lost]


def separate_dimensions(model: onnx.ModelProto) -> None:
    """Give each free dimension of an input a name of its own.

    Exporters give one name to dimensions that need not be equal, such as the lengths of
    two texts. ONNX Runtime would take them to be, when it optimises and plans memory.
    """
    graph = model.graph
    input_dimensions = [
        dim for value in graph.input for dim in tensor_type(value).shape.dim
    ]
    counts = Counter(dim.dim_param for dim in input_dimensions if dim.dim_param)
    shared = {name for name, count in counts.items() if count > 1} | _NAMELESS
    for dim in input_dimensions:
        if dim.dim_param in shared:
            dim.dim_param = unique_name()
    for inner in graphs(graph):
        for value in [*inner.input, *inner.value_info, *inner.output]:
            for dim in tensor_type(value).shape.dim:
                if dim.dim_param in shared:
                    dim.Clear()


def use_defaults(model: onnx.ModelProto) -> None:
    """Remove the optional inputs, so that the graph is as if a request omitted them."""
    graph = model.graph
    defaults = {tensor.name for tensor in graph.initializer}
    required = []
    absent = []
    for value in graph.input:
        if value.type.HasField("optional_type"):
            held = value.type.optional_type.elem_type
            absent.append(
                helper.make_node("Optional", [], [value.name], unique_name(), type=held)
            )
        elif value.name not in defaults:
            required.append(value)
    assign(graph.input, required)
    if absent:
        assign(graph.node, [*absent, *graph.node])


def strip_unused(model: onnx.ModelProto) -> None:
    """Removes the nodes and the inputs that no output needs.

    OpenVINO drops an input that it does not need, and binds the rest by position.
    """
    graph = model.graph
    shapes = {value.name: shape_of(value) for value in graph.input}
    for node in graph.node:
        if node.op_type in ("Shape", "Size"):
            _fold(node, shapes.get(node.input[0]))
    needed = remove_unused_nodes(graph)
    assign(graph.input, [value for value in graph.input if value.name in needed])


def copy_echoed_inputs(model: onnx.ModelProto) -> None:
    """Copies each input that is also an output, as OpenVINO cannot load that."""
    inputs = {value.name for value in model.graph.input}
    for value in model.graph.output:
        if value.name in inputs:
            alias = ALIAS + value.name
            copy = helper.make_node("Identity", [value.name], [alias], unique_name())
            model.graph.node.append(copy)
            value.name = alias


def _fold(node: onnx.NodeProto, shape: tuple[int | None, ...] | None) -> None:
    sizes = [size for size in shape or () if size is not None]
    if shape is None or len(sizes) < len(shape):
        return
    part = sizes[attribute(node, "start", 0) : attribute(node, "end")]
    value = np.array(part if node.op_type == "Shape" else math.prod(sizes), np.int64)
    become(node, "Constant", value=numpy_helper.from_array(value))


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
    tensor = tensor_type(value)
    shape = shape_of(value)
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
