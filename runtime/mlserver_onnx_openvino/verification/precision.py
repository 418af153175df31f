"""Says how closely two correct runs of a model can be expected to agree."""

from collections.abc import Callable

import onnx
from onnx import NodeProto, TensorProto

from ..engine.comparison import Tolerance
from ..graph import operators
from ..graph.index import Graph
from ..graph.protos import all_nodes, attribute

_PRODUCTS = ("MatMul", "Conv", "Gemm", "LSTM", "Attention")
_QUANTISED = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits")
_HALF = {TensorProto.FLOAT16, TensorProto.BFLOAT16}


def is_quantised(graph: Graph) -> bool:
    return any(map(_is_quantised, graph.nodes))


def tolerance_for(graph: Graph, precision: str) -> Tolerance:
    def outputs_after(is_source: Callable[[NodeProto], bool]) -> frozenset[str]:
        names = (name for n in graph.nodes if is_source(n) for name in n.output)
        return frozenset(graph.downstream(names).intersection(graph.outputs))

    ranked = outputs_after(lambda node: node.op_type in operators.RANKING)
    return Tolerance(*_allowance(graph, precision), outputs_after(_is_random), ranked)


def _is_random(node: NodeProto) -> bool:
    trains = node.op_type == "Dropout" and any(node.input[2:])
    return trains or node.op_type in operators.RANDOM


def rounding_of(graph: Graph) -> float:
    """Returns the overall difference that rounding alone can cause in a network."""
    return 1e-3 if _HALF.isdisjoint(graph.types.values()) else 1e-2


def _allowance(graph: Graph, precision: str) -> tuple[float, bool]:
    """Returns the allowed relative difference, and whether it is for whole tensors."""
    products = [any(word in node.op_type for word in _PRODUCTS) for node in graph.nodes]
    is_network = sum(products) > 1
    if is_network and is_quantised(graph):
        return 0.25, True
    has_halves = not _HALF.isdisjoint(graph.types.values())
    if precision != "f32" or (has_halves and is_network):
        return 0.1, True
    if has_halves:
        return 1e-2, False
    floats = set(graph.types.values()) & {TensorProto.FLOAT, TensorProto.DOUBLE}
    return 1e-9 if floats == {TensorProto.DOUBLE} else 1e-3, False


def rounds_rows(model: onnx.ModelProto) -> bool:
    """Returns whether the graph quantises activations, each row by itself."""
    nodes = [node for node in all_nodes(model.graph) if _is_quantised(node)]
    mixing = ("DynamicQuantize", "QAttention")
    return not any(node.op_type.startswith(mixing) for node in nodes) and any(
        node.op_type == "MatMulIntegerToFloat"
        or attribute(node, "accuracy_level", 0) > 1
        for node in nodes
    )


def _is_quantised(node: NodeProto) -> bool:
    return any(word in node.op_type for word in _QUANTISED)
