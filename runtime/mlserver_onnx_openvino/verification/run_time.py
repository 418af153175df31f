"""Whether a graph's run time depends on its inputs' values, or only on their shapes."""

from onnx import TensorProto

from . import operators
from .graph import WIDE_INTEGERS, Graph, bodies

# The size of their output depends on the values of their input.
_SIZED_BY_VALUES = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
_KNOWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}


def time_follows_shapes(graph: Graph) -> bool:
    """False for any loop, branch or text, and for any size that comes from a value."""
    if TensorProto.STRING in (graph.types.get(name) for name in graph.inputs):
        return False
    from_values = graph.from_values()
    for node in graph.nodes:
        if bodies(node) or node.domain not in _KNOWN_DOMAINS:
            return False
        for slot, name in enumerate(node.input):
            is_integer = graph.types.get(name, TensorProto.INT64) in WIDE_INTEGERS
            if name in from_values and (
                node.op_type in _SIZED_BY_VALUES
                or operators.is_control_operand(node, slot, is_integer)
            ):
                return False
    return True
