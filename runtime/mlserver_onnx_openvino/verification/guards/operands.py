"""The terms in which a node's preconditions are written."""

from dataclasses import dataclass

from onnx import NodeProto

from ...graph.editing import Additions
from ...graph.index import Graph
from ...graph.protos import attribute, operand
from .terms import Term


@dataclass(frozen=True)
class Fault:
    """A way in which a request can break a node's precondition."""

    # True, in any element, if it has happened.
    happened: Term
    message: str


class Operands:
    """A node's inputs as terms. It notes those whose values a precondition reads."""

    def __init__(self, graph: Graph, node: NodeProto, add: Additions) -> None:
        self.graph = graph
        self.node = node
        self.add = add
        self.values_read: set[str] = set()

    def name(self, slot: int) -> str:
        return operand(self.node, slot)

    def shape(self, slot: int) -> Term:
        return Term.shape(self.add, self.name(slot))

    def values(self, slot: int) -> Term:
        self.values_read.add(self.name(slot))
        return Term.values(self.add, self.name(slot))

    def setting(self, slot: int, name: str) -> Term:
        """Returns a list that is an attribute in old opsets, and later an input."""
        if self.name(slot):
            return self.values(slot)
        return Term.of(self.add, attribute(self.node, name))

    def is_empty(self, slot: int, axes: slice = slice(None)) -> Term:
        return self.shape(slot)[axes].equals(0).any()

    def may_be_empty(self, slot: int, axes: slice = slice(None)) -> bool:
        unknown = self.name(slot) not in self.graph.shapes
        return bool(self.name(slot)) and (
            unknown or not all(self.graph.shapes[self.name(slot)][axes])
        )
