"""Guards integer division by zero, which kills the process on the CPU provider."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..engine.guards import DIVISION_TRAP
from .graph import INTEGERS, Additions, Graph
from .operators import DIVIDING

_BOOL, _INT64 = TensorProto.BOOL, TensorProto.INT64


def integer_type(graph: Graph, node: NodeProto) -> int | None:
    """The type of an integer Div or Mod; None for any other node."""
    if node.op_type not in DIVIDING:
        return None
    kinds = (graph.types.get(name) for name in [*node.input, *node.output])
    return next((kind for kind in kinds if kind in INTEGERS), None)


def trap_faults(graph: Graph) -> None:
    """Make each division that would kill the process fail as an ordinary error."""

    def edit(node: NodeProto, add: Additions) -> None:
        kind = integer_type(graph, node)
        if kind is None:
            return
        dividend, divisor = node.input
        known = graph.integer_constants.get(divisor)
        if known is not None and not np.isin(known, [0, -1]).any():
            return
        fault = add.op("Not", add.cast(divisor, _BOOL))
        if kind in (TensorProto.INT32, _INT64):
            # The smallest integer divided by -1 raises the same signal.
            smallest = np.iinfo(helper.tensor_dtype_to_np_dtype(kind)).min
            overflow = add.op(
                "And",
                add.op("Equal", dividend, add.constant(smallest, kind)),
                add.op("Equal", divisor, add.constant(-1, kind)),
            )
            fault = add.op("Or", fault, overflow)
        # ONNX has no assertion, but a look-up past the end of a table is an error.
        one = add.op(
            "Gather",
            add.constant([1], _INT64),
            add.cast(fault, _INT64),
            label=DIVISION_TRAP,
        )
        node.input[1] = add.cast(add.op("Mul", add.cast(divisor, _INT64), one), kind)

    graph.rewrite(edit)


def add_zero_check(node: NodeProto, kind: int, add: Additions) -> str:
    """Replace zero divisors by one. Returns a tensor that is false at those places."""
    valid = add.cast(node.input[1], _BOOL)
    node.input[1] = add.op("Add", node.input[1], add.cast(add.op("Not", valid), kind))
    return valid
