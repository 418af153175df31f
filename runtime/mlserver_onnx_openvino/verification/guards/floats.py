"""Finds NaN and infinities that arise in a graph, which OpenVINO can make finite.

One that reaches an output is seen there. So a node's result needs a check only if it
may be such a value, and may then pass through a node that could hide it, such as Relu.
"""

import math

import numpy as np
from onnx import NodeProto, TensorProto

from ...graph import operators
from ...graph.editing import Additions
from ...graph.index import Graph
from ...graph.operators import NARROW_FLOATS, names
from ...graph.protos import attribute
from .ranges import Ranges

_FLOAT = TensorProto.FLOAT
_LARGEST = float(np.finfo(np.float32).max)
# A normalisation squares its operand, and overflows unseen from about here on.
_LARGEST_SQUARED = 1e17
# Finite operands can give these a result that is not. OpenVINO adds some cases: its
# ReduceProd can give NaN for zero, and its LpNormalization does for a vector of zeros.
_OFTEN_NOT_FINITE = names(
    "Exp Sinh Cosh Asin Acos Acosh Atanh ReduceProd LpNormalization"
)
# On OpenVINO, these treat NaN and infinities as the CPU provider does.
_FAITHFUL = names(
    "Add Sub Mul Div Sum Mean Neg Abs Sqrt Reciprocal MatMul Gemm Conv ConvTranspose "
    "Einsum ReduceSum ReduceMean ReduceSumSquare CumSum AveragePool GlobalAveragePool "
    "BatchNormalization LayerNormalization Tanh Sigmoid Erf Gelu LeakyRelu Pad Dropout "
    "Floor Ceil Round IsNaN IsInf"
)
# An infinity that masks a value passes through these as it is...
_KEEPING_A_MASK = names("Add Sum Max Min Clip Cast CastLike Pad")
# ...and these make the right finite value of it.
_ENDING_A_MASK = operators.COMPARING | names("Exp Sigmoid Tanh Relu ArgMax ArgMin")
# Of values that are all -inf, OpenVINO takes the lowest finite float to be the largest.
_EXTREMES = names("ReduceMax ReduceMin MaxPool GlobalMaxPool")
# No size of a finite operand can make these go wrong.
_FOR_ANY_SIZE = _KEEPING_A_MASK | _EXTREMES | names("Neg Abs Relu Floor Ceil")
_SQUASHING = (
    operators.COMPARING
    | operators.MEASURING
    | operators.RANKING
    | names("Softmax Sigmoid Tanh Sign IsNaN IsInf")
)


def needs_size_limit(graph: Graph, source: str) -> bool:
    """Returns whether a huge value in this input could overflow in the graph."""

    def passes(node: NodeProto) -> bool:
        return node.op_type in _FOR_ANY_SIZE or operators.only_moves(node)

    return any(
        not (passes(node) or node.op_type in _SQUASHING)
        for node, _ in graph.users(graph.downstream([source], passes))
    )


def limits_to_check(graph: Graph) -> dict[str, float]:
    """Returns each tensor that needs a check, with the magnitude to stay below."""
    ranges = Ranges(graph)
    masked = graph.downstream(ranges.not_finite, lambda n: _keeps_mask(graph, n))
    limits = {
        node.input[0]: _LARGEST_SQUARED
        for node in graph.nodes
        if node.op_type.endswith("Normalization")
        and node.op_type != "BatchNormalization"
        and node.input[0] in graph.producers
        and ranges[node.input[0]].digits > math.log10(_LARGEST_SQUARED)
    }
    for node in graph.nodes:
        result = node.output[0] if node.output else ""
        if graph.types.get(result) not in NARROW_FLOATS or result not in graph.varying:
            continue
        reads_mask = not masked.isdisjoint(node.input) and result not in masked
        if reads_mask and node.op_type in _EXTREMES:
            limits[result] = _LARGEST
            continue
        is_source = reads_mask and node.op_type not in _ENDING_A_MASK
        is_source = is_source or _may_not_be_finite(graph, ranges, node)
        if is_source and _may_be_hidden(graph, result, masked):
            limits.setdefault(result, math.inf)
    return limits


def add_finite_check(name: str, limit: float, add: Additions) -> str:
    """Returns a tensor that is false where the named one is NaN or reaches `limit`."""
    size = add.op("Abs", add.cast(name, _FLOAT))
    return add.op("Less", size, add.constant(limit, _FLOAT))


def selecting_node(graph: Graph, name: str) -> tuple[NodeProto, int] | None:
    """Returns the Where and its slot, if this tensor's values go only there.

    Exporters compute both sides of a choice, so the side that is not chosen may be
    anything. T5 takes the logarithm of a distance of zero in every run.
    """
    while name not in graph.outputs:
        users = [
            (node, slot)
            for node, slot in graph.users([name])
            if node.op_type not in operators.MEASURING
        ]
        if len(users) != 1:
            break
        ((node, slot),) = users
        if node.op_type == "Where" and slot > 0:
            return node, slot
        if node.op_type not in operators.ELEMENTWISE:
            break
        name = node.output[0]
    return None


def _keeps_mask(graph: Graph, node: NodeProto) -> bool:
    if node.op_type in ("Mul", "Div"):
        scale = graph.constant(node.input[1])
        return scale is not None and bool(np.all(np.isfinite(scale) & (scale != 0)))
    if node.op_type == "Clip":
        # With bounds as inputs, the infinity may be just an open end.
        return not any(node.input[1:])
    return node.op_type in _KEEPING_A_MASK or operators.only_moves(node)


def _may_not_be_finite(graph: Graph, ranges: Ranges, node: NodeProto) -> bool:
    op = node.op_type
    if op in _OFTEN_NOT_FINITE:
        return True
    least = ranges[node.input[0]].least if node.input else 0
    if op in ("Div", "Mod", "Reciprocal") and not ranges.excludes_zero(node.input[-1]):
        return True
    if (op in ("Log", "ReduceLogSum") and least <= 0) or (op == "Sqrt" and least < 0):
        return True
    if op == "Pow":
        power = graph.exponent(node)
        if power is None or (power < 0 and least <= 0) or (power % 1 and least < 0):
            return True
    digits = ranges[node.output[0]].digits
    largest_operand = max((ranges[name].digits for name in node.input), default=0)
    return digits > max(math.log10(_LARGEST), largest_operand)


def replaces_nan_row(graph: Graph, node: NodeProto) -> bool:
    """Exported attention does this for a Softmax in which everything is masked."""
    if node.op_type != "Where" or graph.constant(node.input[1]) is None:
        return False
    test, _, source = (graph.producers.get(name) for name in node.input)
    return bool(
        test
        and source
        and (test.op_type, source.op_type) == ("IsNaN", "Softmax")
        and test.input[0] == node.input[2]
    )


def _may_be_hidden(graph: Graph, source: str, masked: set[str]) -> bool:
    def is_faithful(node: NodeProto) -> bool:
        if node.op_type in ("Softmax", "LogSoftmax"):
            # OpenVINO keeps NaN in only some places of the row. That is enough for an
            # output, and for attention, which sums the row.
            users = graph.users(node.output)
            last = (graph.rank(node.input[0]) or 0) - 1
            is_summed = attribute(node, "axis") in (-1, last) and all(
                (user.op_type, slot) == ("MatMul", 0) for user, slot in users
            )
            return node.input[0] in masked or is_summed or not users
        if node.op_type == "Cast":
            return attribute(node, "to") in operators.FLOATS
        if node.op_type == "Pow":
            return graph.exponent(node) == 2
        return node.op_type in _FAITHFUL or operators.only_moves(node)

    def passes(node: NodeProto) -> bool:
        ends = node.op_type in ("IsNaN", "IsInf") or replaces_nan_row(graph, node)
        return is_faithful(node) and not ends

    return any(
        not (is_faithful(node) or node.op_type in operators.MEASURING)
        for node, _ in graph.users(graph.downstream([source], passes))
    )
