"""Guards large integers. OpenVINO stores 32 bits, and often computes in floats."""

import math

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ...graph import operators
from ...graph.editing import Additions
from ...graph.index import Graph
from ...graph.operators import INTEGERS
from ...graph.protos import attribute

EXACT_AS_FLOAT = 2**24
EXACT_WHEN_MOVED = 2**31 - 1
_FLOAT = TensorProto.FLOAT


def exact_up_to(graph: Graph, source: str) -> float:
    """Returns the magnitude up to which OpenVINO keeps this tensor exact in all its
    uses.
    """
    limit = math.inf
    seen = {source}
    pending = [source]
    while pending:
        name = pending.pop()
        if name in graph.outputs or not graph.consumers.get(name):
            limit = min(limit, EXACT_WHEN_MOVED)
        for node, slot in graph.consumers.get(name, []):
            is_cast = node.op_type == "Cast"
            if operators.moves(node, slot) or (
                is_cast and attribute(node, "to") in INTEGERS
            ):
                pending += set(node.output) - seen
                seen.update(node.output)
            elif is_cast or operators.converts_to_float(node, slot):
                limit = min(limit, EXACT_WHEN_MOVED)
            elif not operators.saturates(node, slot):
                return EXACT_AS_FLOAT
    return limit


def oversized_constant(graph: Graph) -> str | None:
    constants = dict(graph.integer_constants)
    for node in graph.nodes:
        if node.op_type == "ConstantOfShape":
            constants[node.output[0]] = graph.fill_of(node)
    for name, values in constants.items():
        used = (
            graph.consumers.get(name)
            or name in graph.outputs
            or name in graph.producers
        )
        if used and values.size and values.dtype.kind in "iu":
            magnitude = max(int(values.max()), -int(values.min()))
            if magnitude > EXACT_AS_FLOAT and magnitude > exact_up_to(graph, name):
                return f"constant {name!r} holds integers that OpenVINO would alter"
    return None


def may_overflow(graph: Graph, node: NodeProto) -> bool:
    kind = graph.types.get(node.output[0])
    if kind not in INTEGERS:
        return False
    if node.op_type in ("Cast", "CastLike"):
        source = graph.types.get(node.input[0])
        if source == TensorProto.BOOL or source == TensorProto.STRING:
            return False
        if source not in INTEGERS:
            return True
        source_low, source_high = _exact_range(source)
        target_low, target_high = _exact_range(kind)
        return source_low < target_low or source_high > target_high
    return node.op_type in operators.GROWING or node.op_type == "BitShift"


def add_overflow_check(graph: Graph, node: NodeProto, add: Additions) -> str:
    """Repeat the node in floats, which do not wrap. Returns whether the result fits."""
    op = node.op_type
    if op in ("Cast", "CastLike"):
        shadow = add.cast(node.input[0], _FLOAT)
    elif op == "BitShift":
        value, bits = (add.cast(name, _FLOAT) for name in node.input)
        shifted = add.op("Mul", value, add.op("Pow", add.constant(2, _FLOAT), bits))
        shadow = shifted if attribute(node, "direction") == b"LEFT" else value
    else:
        operands = [
            name
            if not name or operators.is_control_operand(node, slot, True)
            else add.cast(name, _FLOAT)
            for slot, name in enumerate(node.input)
        ]
        if op.startswith("Reduce") and op != "ReduceProd":
            # Partial sums may leave the exact range even though the total does not.
            operands[0] = add.op("Abs", operands[0])
        shadow = add.op(op, *operands)
        add.nodes[-1].attribute.extend(node.attribute)
    low, high = _exact_range(graph.types[node.output[0]])
    return add.op(
        "And",
        add.op("Greater", shadow, add.constant(low - 1, _FLOAT)),
        add.op("Less", shadow, add.constant(high + 1, _FLOAT)),
    )


def division_type(graph: Graph, node: NodeProto) -> int | None:
    """Returns the type of an integer Div or Mod whose divisor may be zero or -1."""
    if node.op_type not in operators.DIVIDING:
        return None
    if node.input[1] not in graph.varying:
        known = graph.integer_constants.get(node.input[1])
        if known is None or not np.isin(known, [0, -1]).any():
            return None
    kinds = (graph.types.get(name) for name in [*node.input, *node.output])
    return next((kind for kind in kinds if kind in INTEGERS), None)


def add_division_check(node: NodeProto, kind: int, add: Additions) -> str:
    """Divide by one where a division could kill the process, and be false there."""
    dividend, divisor = node.input
    valid = add.cast(divisor, TensorProto.BOOL)
    if kind in (TensorProto.INT32, TensorProto.INT64):
        # The smallest integer cannot be divided by -1.
        lowest = add.constant(-EXACT_WHEN_MOVED, _FLOAT)
        valid = add.op(
            "And", valid, add.op("Greater", add.cast(dividend, _FLOAT), lowest)
        )
    kept = add.op("Mul", divisor, add.cast(valid, kind))
    node.input[1] = add.op("Add", kept, add.cast(add.op("Not", valid), kind))
    return valid


def _exact_range(kind: int) -> tuple[int, int]:
    bounds = np.iinfo(helper.tensor_dtype_to_np_dtype(kind))
    return max(bounds.min, -EXACT_AS_FLOAT), min(bounds.max, EXACT_AS_FLOAT)
