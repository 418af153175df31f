"""How closely two correct runs of a model can be expected to agree."""

from onnx import TensorProto

from ..engine.comparison import Tolerance
from . import operators
from .graph import Graph

_PRODUCTS = ("MatMul", "Conv", "Gemm", "LSTM", "Attention")
_QUANTISED = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits")
_HALF = {TensorProto.FLOAT16, TensorProto.BFLOAT16}


def tolerance_for(graph: Graph, precision: str) -> Tolerance:
    random = graph.downstream(
        [
            name
            for node in graph.nodes
            # Dropout is random when its third operand switches training on.
            if node.op_type in operators.RANDOM
            or (node.op_type == "Dropout" and any(node.input[2:]))
            for name in node.output
        ]
    )
    random_outputs = frozenset(random.intersection(graph.outputs))
    op_types = [node.op_type for node in graph.nodes]
    is_network = sum(any(word in op for word in _PRODUCTS) for op in op_types) > 1
    if is_network and any(word in op for op in op_types for word in _QUANTISED):
        return Tolerance(0.25, True, random_outputs)
    has_halves = not _HALF.isdisjoint(graph.types.values())
    if precision != "f32" or (has_halves and is_network):
        return Tolerance(0.1, True, random_outputs)
    if has_halves:
        return Tolerance(1e-2, False, random_outputs)
    floats = set(graph.types.values()) & {TensorProto.FLOAT, TensorProto.DOUBLE}
    return Tolerance(
        1e-9 if floats == {TensorProto.DOUBLE} else 1e-3, False, random_outputs
    )
