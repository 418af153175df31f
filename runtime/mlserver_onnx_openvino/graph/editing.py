"""Edits a graph's nodes: adds nodes around one, changes one, or removes unused ones."""

from collections.abc import Callable
from typing import Any

from onnx import GraphProto, NodeProto, helper

from ..engine.sessions import ADDED
from .builder import Builder, new_name
from .protos import assign, names_read


def unique_name() -> str:
    return new_name(ADDED)


class Additions(Builder):
    """Collects the nodes to put around one node. The guards skip these nodes."""

    def __init__(self, opset: int) -> None:
        super().__init__(opset, ADDED)
        # How many of the new nodes go before the node. None means that all do.
        self.before: int | None = None

    def after_the_node(self) -> None:
        """The nodes that are added from now on may use the node's outputs."""
        if self.before is None:
            self.before = len(self.nodes)


Edit = Callable[[NodeProto, Additions], None]


def rewrite(graph: GraphProto, opset: int, edit: Edit) -> None:
    """Offer each of the model's own nodes to `edit`, and insert what that adds.

    Nested graphs are left alone. To edit them too, rewrite the innermost first, as
    this copies the graph's nodes.
    """
    nodes = []
    for node in graph.node:
        add = Additions(opset)
        if not node.name.startswith(ADDED):
            edit(node, add)
        before = len(add.nodes) if add.before is None else add.before
        nodes += [*add.nodes[:before], node, *add.nodes[before:]]
    if len(nodes) > len(graph.node):
        assign(graph.node, nodes)


def become(node: NodeProto, op_type: str, *inputs: str, **attributes: Any) -> None:
    """Make the node compute something else, under the same name and outputs."""
    node.CopyFrom(
        helper.make_node(op_type, inputs, node.output, node.name, **attributes)
    )


def remove_unused_nodes(graph: GraphProto) -> set[str]:
    """Removes the nodes that no output needs, and returns the names that are needed.

    The nodes must be in an order in which they can run.
    """
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed |= names_read(node)
    return needed
