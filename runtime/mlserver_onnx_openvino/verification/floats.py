"""NaN and infinities that arise inside a graph, which OpenVINO can make finite."""

import numpy as np
from onnx import NodeProto, TensorProto

from .graph import Additions, Graph

_FLOAT = TensorProto.FLOAT
_EXTREMES = ("ReduceMax", "ReduceMin")
_DROPPING_NAN = {"Relu", "Max", "Min", "Clip", "MaxPool", "HardSigmoid", *_EXTREMES}
_NEVER_NEGATIVE = {"Abs", "Exp", "Relu", "Sigmoid", "Softmax", "Softplus"}
# The square root of one of these is a norm, which OpenVINO cannot fuse with a check.
_SUMS = {"ReduceMean", "ReduceSum", "ReduceSumSquare"}


def may_hide_non_finite(graph: Graph, node: NodeProto) -> bool:
    """Whether the node can give a NaN or infinity that OpenVINO would make finite."""
    op = node.op_type
    if (
        op not in ("Log", "Sqrt", *_EXTREMES)
        or graph.types.get(node.input[0]) != _FLOAT
    ):
        return False
    if op in _EXTREMES:
        return True
    source = graph.producers.get(node.input[0])
    if source and source.op_type == "Add":  # Usually this adds an epsilon.
        source = graph.producers.get(source.input[0], source)
    if source and source.op_type in _NEVER_NEGATIVE | _SUMS:
        return False
    return any(
        user.op_type in _DROPPING_NAN
        for name in graph.downstream(node.output)
        for user, _ in graph.consumers.get(name, [])
    )


def add_finite_check(node: NodeProto, add: Additions) -> str:
    """Returns a tensor that is false where the node's result is not finite."""
    if node.op_type not in _EXTREMES:
        return add.op("Not", add.op("Less", node.input[0], add.constant(0, _FLOAT)))
    # OpenVINO's largest of values that are all -inf is the lowest finite float.
    extreme = add.op(node.op_type, *node.input)
    add.nodes[-1].attribute.extend(node.attribute)
    largest = add.constant(np.finfo(np.float32).max, _FLOAT)
    return add.op("Less", add.op("Abs", extreme), largest)
