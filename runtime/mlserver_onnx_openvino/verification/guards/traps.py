"""Makes a node on the CPU provider fail with an ordinary error."""

import itertools
from collections.abc import Iterable

from onnx import GraphProto, NodeProto, TensorProto

from ...graph.editing import Additions, rewrite
from ...graph.index import Graph
from ...graph.protos import describe
from .operands import Operands
from .preconditions import faults_of
from .terms import Term

# They start far from any index that a model's own Gather is likely to fail on.
_numbers = itertools.count(7_391_000_000)


def add_traps(graph: Graph, within: Iterable[GraphProto]) -> dict[int, str]:
    """Check the preconditions of the nodes in these graphs, given outer ones first.

    Returns what it means when a trap fails, by the trap's number.
    """
    meanings = {}

    def edit(node: NodeProto, add: Additions) -> None:
        faults = faults_of(Operands(graph, node, add))
        if not faults:
            return
        # A weight that passed through a trap would be packed anew on every run.
        varying = [i for i, name in enumerate(node.input) if name in graph.varying]
        slot = varying[0] if varying else 0
        shape = Term.shape(add, node.input[slot]).name
        for fault in faults:
            # ONNX has no assertion, but a look-up past the end of a table is an error.
            number = next(_numbers)
            meanings[number] = f"{fault.message} at {describe(node)}"
            index = fault.happened.any().as_number() * number
            table = add.constant([1], TensorProto.INT64)
            one = add.op("Gather", table, add.on_axes("Squeeze", index.name, [0]))
            shape = add.op("Mul", shape, one)
        # This copies nothing. It makes the node wait for its traps.
        node.input[slot] = add.op("Reshape", node.input[slot], shape)

    for body in reversed(list(within)):
        rewrite(body, graph.opset, edit)
    return meanings
