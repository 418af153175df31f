"""Repairs faults of the CPU provider, where a small change gives the right value."""

import onnx
from onnx import NodeProto, TensorProto

from ...graph.editing import Additions, rewrite
from ...graph.operators import INTEGERS
from ...graph.protos import all_nodes, attribute, graphs, opset_of
from .terms import Term


def repair(model: onnx.ModelProto) -> bool:
    """Returns whether the model had anything to repair."""
    rounded = {
        node.output[0]
        for node in all_nodes(model.graph)
        if node.op_type == "Cast" and attribute(node, "to") in INTEGERS
    }
    is_changed = False

    def edit(node: NodeProto, add: Additions) -> None:
        nonlocal is_changed
        if node.op_type == "ReverseSequence":
            _reverse_at_least_one(node, add)
        elif node.op_type == "Cast" and node.input[0] in rounded:
            _keep_casts_apart(node, add)
        is_changed |= bool(add.nodes)

    for body in reversed(list(graphs(model.graph))):
        rewrite(body, opset_of(model), edit)
    return is_changed


def _reverse_at_least_one(node: NodeProto, add: Additions) -> None:
    """The provider writes nothing for a length of 0. A length of 1 means the same."""
    lengths = Term(add, node.input[1])
    steps = Term.shape(add, node.input[0])[attribute(node, "time_axis", 0)]
    node.input[1] = (lengths + (lengths.equals(0) & (steps > 0)).as_number()).name


def _keep_casts_apart(node: NodeProto, add: Additions) -> None:
    """ONNX Runtime merges float to integer to boolean into one cast, so 0.5 is true."""
    if attribute(node, "to") == TensorProto.BOOL:
        node.input[0] = add.op("Abs", node.input[0])
