"""Adds nodes to a graph, in a form that is valid at the model's opset."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper
from onnx import TensorProto as Types

from ...engine.sessions import ADDED
from .protos import assign

# From these opsets on, `axes` is an input and no longer an attribute.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_OTHER_AXES_AS_INPUT = 18

_numbers = itertools.count()


def unique_name() -> str:
    return f"{ADDED}{next(_numbers)}"


class Additions:
    """Collects the nodes to put around one node, and gives them unique names."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        # How many of them go before the node. None: all of them.
        self.before: int | None = None

    def after_the_node(self) -> None:
        """The nodes that are added from now on may use the node's outputs."""
        if self.before is None:
            self.before = len(self.nodes)

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = unique_name()
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def on_axes(
        self, op_type: str, name: str, axes: Sequence[int], **attributes: Any
    ) -> str:
        if self.opset < _AXES_AS_INPUT.get(op_type, _OTHER_AXES_AS_INPUT):
            return self.op(op_type, name, axes=list(axes), **attributes)
        return self.op(op_type, name, self.constant(axes, Types.INT64), **attributes)

    def cast(self, name: str, to: int) -> str:
        return self.op("Cast", name, to=to)

    def constant(self, value: Any, kind: int) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(kind))
        return self.op("Constant", value=numpy_helper.from_array(array))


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
