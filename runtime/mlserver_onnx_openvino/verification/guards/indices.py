"""Guards indices. Out of range, OpenVINO's Gather reads zeros and Scatter crashes."""

import numpy as np
from onnx import NodeProto, TensorProto

from ...engine.guards import IndexBound
from ...graph import operators
from ...graph.editing import Additions
from ...graph.index import Graph
from ...graph.operators import INTEGERS, WIDE_INTEGERS
from ...graph.protos import attribute

_FLOAT = TensorProto.FLOAT
_INT64 = TensorProto.INT64


def _by_coordinates(node: NodeProto) -> bool:
    return node.op_type.endswith("ND")


def table_sizes(graph: Graph, node: NodeProto) -> tuple[int, ...] | None:
    """Returns the sizes of the indexed axes, if they are fixed."""
    table = graph.shapes.get(node.input[0])
    indices = graph.shapes.get(node.input[1])
    if not table:
        return None
    if not _by_coordinates(node):
        first = attribute(node, "axis", 0) % len(table)
        count = 1
    elif indices and indices[-1]:
        first = attribute(node, "batch_dims", 0)
        count = indices[-1]
    else:
        return None
    sizes = tuple(size for size in table[first : first + count] if size is not None)
    return sizes if len(sizes) == count else None


def _source(graph: Graph, name: str, through: frozenset[str]) -> str:
    while node := graph.producers.get(name):
        widens = node.op_type == "Cast" and attribute(node, "to") in WIDE_INTEGERS
        if not (widens or node.op_type in through):
            break
        name = node.input[0]
    return name


def always_in_range(graph: Graph, node: NodeProto) -> bool:
    if _by_coordinates(node):
        return False
    source = _source(graph, node.input[1], operators.RESHAPING | {"Slice"})
    values = graph.integer_constants.get(source)
    if values is None:
        return False
    table = graph.producers.get(node.input[0])
    if not values.size or (table and table.op_type == "Shape"):
        return True
    # An axis of unknown size has at least a first and a last entry, unless an input
    # is empty, and those requests have a guard of their own.
    (size,) = table_sizes(graph, node) or (1,)
    return -size <= int(values.min()) and int(values.max()) < size


def bound_on_input(graph: Graph, node: NodeProto) -> IndexBound | None:
    """Returns a check that needs no run, if the indices come from the request."""
    through = frozenset() if _by_coordinates(node) else operators.RESHAPING
    source = _source(graph, node.input[1], through)
    sizes = table_sizes(graph, node)
    if sizes and source in graph.inputs and graph.types.get(source) in INTEGERS:
        return IndexBound(source, sizes)
    return None


def _bounds(graph: Graph, node: NodeProto, add: Additions) -> tuple[str, str]:
    """Returns the sizes of the indexed axes as floats, and their negatives."""
    table, indices = node.input[:2]
    if table not in graph.varying and (known := table_sizes(graph, node)):
        # Nodes that read only constants can become a subgraph of their own.
        fixed = np.array(known if _by_coordinates(node) else known[0])
        return add.constant(fixed, _FLOAT), add.constant(-fixed, _FLOAT)
    shape = add.op("Shape", table)
    if _by_coordinates(node):
        first = add.constant([attribute(node, "batch_dims", 0)], _INT64)
        count = add.op("Gather", add.op("Shape", indices), add.constant([-1], _INT64))
        sizes = add.op("Slice", shape, first, add.op("Add", first, count))
    else:
        sizes = add.op(
            "Gather", shape, add.constant(attribute(node, "axis", 0), _INT64)
        )
    sizes = add.cast(sizes, _FLOAT)
    return sizes, add.op("Neg", sizes)


def add_range_check(graph: Graph, node: NodeProto, add: Additions) -> str:
    """Use 0 for each index out of range. The tensor returned is false there."""
    indices = node.input[1]
    sizes, lowest = _bounds(graph, node, add)
    values = add.cast(indices, _FLOAT)
    too_low = add.op("Less", values, lowest)
    valid = add.op("And", add.op("Less", values, sizes), add.op("Not", too_low))
    node.input[1] = add.op("Mul", add.cast(indices, _INT64), add.cast(valid, _INT64))
    return valid
