"""Operators that OpenVINO gets wrong on rare values, and what takes their place.

Such a node is either written out in operators that OpenVINO computes rightly, or kept
on the CPU provider while the rest of the graph stays on OpenVINO. Operators that the
provider declines, and that would cut common exports into pieces, are written out too.
"""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ...engine.sessions import CPU_ONLY_GRAPH, KEPT
from ...graph import operators
from ...graph.editing import Additions, become, unique_name
from ...graph.index import Graph
from ...graph.operators import INTEGERS, NARROW_FLOATS, names
from ...graph.protos import all_nodes, attribute, attributes, graphs, operand

_WHERE_FROM_OPSET = 9
_EQUAL_FLOATS_FROM_OPSET = 11
# The last bit of an operand can change the result of these by a whole step.
_STEPS = operators.COMPARING | names("Floor Ceil Round Sign Mod Range NonZero")
_KEEPING_WHOLE_NUMBERS = names(
    "Add Sub Mul Div Neg Abs Min Max Clip Relu Cast CastLike"
)
_FRACTIONAL = names("ReduceMean ReduceL2 ReduceLogSum ReduceLogSumExp Resize")
# Below this, OpenVINO's Softplus has more error than three terms of its series.
_SOFTPLUS_TAIL = -3


def differs_on_rare_values(graph: Graph, node: NodeProto) -> bool:
    """Returns whether the node must be kept on the CPU provider."""
    op = node.op_type
    result = node.output[0] if node.output else ""
    # OpenVINO orders equal values differently, and it drops a box whose overlap is just
    # at the threshold.
    if op in ("TopK", "NonMaxSuppression"):
        return True
    if op in operators.SOFTMAXES and graph.opset < operators.SOFTMAX_ON_ONE_AXIS_FROM:
        last = (graph.rank(node.input[0]) or 0) - 1
        return last >= 0 and attribute(node, "axis", 1) not in (-1, last)
    if op == "QuantizeLinear":
        # It adds the zero point before it rounds, so an odd one rounds halves wrongly.
        return not graph.varying.isdisjoint(node.input[1:])
    if graph.types.get(result) in NARROW_FLOATS:
        # It loses the remainder of a large float. And it multiplies by a reciprocal, so
        # 41 / 41 is just below 1.
        return op == "Mod" or (op == "Div" and _needs_exact_quotient(graph, node))
    if graph.types.get(result) in INTEGERS and result in graph.varying:
        # It rounds these where ONNX Runtime truncates. A division by a constant it may
        # fuse with the node before, and then not round at all.
        is_fused = op == "Div" and node.input[1] not in graph.varying
        return op in _FRACTIONAL or (is_fused and result in graph.from_values)
    return False


def _needs_exact_quotient(graph: Graph, node: NodeProto) -> bool:
    divisor = graph.constant(node.input[1])
    if node.output[0] not in graph.varying or (
        divisor is not None and np.all(np.abs(np.frexp(divisor)[0]) == 0.5)
    ):
        return False  # It is the same in every run, or the reciprocal is exact.

    def makes_integers(user: NodeProto) -> bool:
        return user.op_type in ("Cast", "CastLike") and (
            graph.types.get(user.output[0]) not in operators.FLOATS
        )

    def passes(user: NodeProto) -> bool:
        return operators.only_moves(user) or user.op_type in _KEEPING_WHOLE_NUMBERS

    return any(
        user.op_type in _STEPS or makes_integers(user)
        for user, _ in graph.users(graph.downstream(node.output, passes))
    )


def keep_on_cpu(graph: Graph, node: NodeProto, add: Additions) -> None:
    """Move the node into a branch that is always taken, and that OpenVINO declines.

    ONNX Runtime has no setting for the provider of a single node. But OpenVINO takes no
    node that involves a string, and the other branch reads one.
    """
    text = add.constant([""], TensorProto.STRING)
    reader = helper.make_node("Identity", [text], [unique_name()], unique_name())
    branches = {}
    for key, extra in (("then_branch", []), ("else_branch", [reader])):
        inner = copy.deepcopy(node)
        inner.output[:] = [name and unique_name() for name in node.output]
        outputs = [
            _typed_as(graph, result, name)
            for result, name in zip(node.output, inner.output, strict=True)
            if name
        ]
        branches[key] = helper.make_graph([inner, *extra], CPU_ONLY_GRAPH, [], outputs)
    always = add.constant(True, TensorProto.BOOL)
    results = [name for name in node.output if name]
    node.CopyFrom(
        helper.make_node("If", [always], results, KEPT + node.name, **branches)
    )


def _typed_as(graph: Graph, source: str, name: str) -> onnx.ValueInfoProto:
    """OpenVINO must know the rank, and ONNX Runtime works out less inside a branch."""
    if source not in graph.types or source in graph.containers:
        return onnx.ValueInfoProto(name=name)
    kind = graph.types[source]
    shape = graph.shapes.get(source)
    return helper.make_tensor_value_info(name, kind, shape)


def write_out(graph: Graph, node: NodeProto, add: Additions) -> None:
    """Replace the node, if it is one of those that have a correct substitute."""
    kind = graph.types.get(node.output[0]) if node.output else None
    if node.op_type == "ReduceL1":
        _sum_of_magnitudes(node, add)
    elif node.op_type == "Cast" and kind == TensorProto.BOOL:
        _is_not_zero(graph, node, add)
    elif node.op_type == "IsNaN":
        _differs_from_itself(graph, node, add)
    elif node.op_type == "ConstantOfShape":
        _scalar_as_constant(graph, node)
    elif kind not in NARROW_FLOATS:
        return
    elif node.op_type == "ReduceLogSumExp":
        _log_sum_exp(node, add)
    elif node.op_type == "PRelu":
        _leaky_slopes(graph, node, add)
    elif node.op_type == "Softplus" and graph.opset >= _WHERE_FROM_OPSET:
        # Before Tanh it is part of Mish, which OpenVINO computes in one accurate step.
        users = {user.op_type for user, _ in graph.users(node.output)}
        if users != {"Tanh"} or node.output[0] in graph.outputs:
            _softplus(node, kind, add)


def drop_idle_casts(graph: Graph, model: onnx.ModelProto) -> None:
    """Bypass each Cast to the type that its operand has anyway.

    When one leads from an input to an output, OpenVINO writes the result into the
    buffer that an earlier request had for that input.
    """
    same: dict[str, str] = {}
    outputs = {value.name for body in graphs(model.graph) for value in body.output}
    for node in all_nodes(model.graph):
        node.input[:] = [same.get(name, name) for name in node.input]
        if node.op_type not in ("Cast", "CastLike"):
            continue
        kind = graph.types.get(node.input[0])
        if kind and kind == graph.types.get(node.output[0]):
            become(node, "Identity", node.input[0])
            if node.output[0] not in outputs:
                same[node.output[0]] = node.input[0]


def _log_sum_exp(node: NodeProto, add: Additions) -> None:
    """OpenVINO does not subtract the maximum first, and so overflows from 89 on."""

    def reduce(op_type: str, name: str, **changes: Any) -> str:
        return add.op(op_type, name, *node.input[1:], **attributes(node) | changes)

    data = node.input[0]
    shifted = add.op("Sub", data, reduce("ReduceMax", data, keepdims=1))
    rest = reduce("ReduceLogSum", add.op("Exp", shifted))
    become(node, "Add", reduce("ReduceMax", data), rest)


def _sum_of_magnitudes(node: NodeProto, add: Additions) -> None:
    """OpenVINO's ReduceL1 is NaN for zeros, and takes the wrong axes for integers."""
    sizes = add.op("Abs", node.input[0])
    options = attributes(node)
    if axes := options.pop("axes", None):
        become(node, "Identity", add.on_axes("ReduceSum", sizes, axes, **options))
    else:
        become(node, "ReduceSum", sizes, *filter(None, [operand(node, 1)]), **options)


def _is_not_zero(graph: Graph, node: NodeProto, add: Additions) -> None:
    """After a Split, OpenVINO's cast to booleans rounds small floats to false."""
    source = graph.types.get(node.input[0])
    if source in NARROW_FLOATS:
        become(node, "Greater", add.op("Abs", node.input[0]), add.constant(0, source))


def _differs_from_itself(graph: Graph, node: NodeProto, add: Additions) -> None:
    """The provider declines IsNaN, which exported attention has in every layer."""
    x = node.input[0]
    if graph.types.get(x) in NARROW_FLOATS and graph.opset >= _EQUAL_FLOATS_FROM_OPSET:
        become(node, "Not", add.op("Equal", x, x))


def _scalar_as_constant(graph: Graph, node: NodeProto) -> None:
    """The provider declines an empty operand, and the shape of a scalar is empty."""
    shape = graph.constant(node.input[0])
    if shape is not None and not shape.size:
        value = numpy_helper.from_array(graph.fill_of(node).reshape(()))
        become(node, "Constant", value=value)


def _leaky_slopes(graph: Graph, node: NodeProto, add: Additions) -> None:
    """OpenVINO applies a vector of slopes to the second axis whenever it fits there."""
    slopes = graph.shapes.get(node.input[1])
    if slopes and len(slopes) == 1 and slopes != (1,):
        rank = graph.rank(node.input[0]) or 0
        if rank > 2:
            node.input[1] = add.on_axes("Unsqueeze", node.input[1], range(rank - 1))


def _softplus(node: NodeProto, kind: int, add: Additions) -> None:
    """OpenVINO's result is off by about 2e-6, and so can be negative."""
    x = node.input[0]
    tail = add.constant(_SOFTPLUS_TAIL, kind)
    power = add.op("Exp", add.op("Min", x, tail))
    # log(1 + p) is p * (1 - p * (1/2 - p/3)), for small p.
    series = add.constant(1 / 3, kind)
    for coefficient in (1 / 2, 1):
        series = add.op(
            "Sub", add.constant(coefficient, kind), add.op("Mul", power, series)
        )
    become(
        node,
        "Where",
        add.op("Less", x, tail),
        add.op("Mul", power, series),
        add.op("Softplus", x),
    )
