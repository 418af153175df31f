"""Finds patterns in a graph without loops or branches, and replaces its nodes."""

from pathlib import Path
from typing import Any, TypeAlias

import onnx
from onnx import TensorProto

from ..core.tensors import Array
from . import interface
from .builder import Builder
from .external_data import WeightsFile
from .index import Index
from .normalise import normalise
from .protos import assign, attribute, opset_of, remove_unused_weights
from .storage import ADDED_FILE

# An operator with its first operands, a constant's value, or a name to capture a tensor
# under. A name that starts with "#" matches only a constant with one value.
Pattern: TypeAlias = "tuple[Any, ...] | float | str"
# The captured tensors. Each operator's result is there too, under the operator's name.
Captures = dict[str, str]
_COMMUTATIVE = ("Add", "Mul")


class NoMatch(Exception):
    """The graph lacks the pattern that a rewrite needs. The message says which."""


class Editor(Builder):
    """Edits a normalised model whose floats are all FP32. `commit` applies the edits.

    A new node replaces the node that gave its outputs before. Until the commit, `index`
    shows the graph as it was. `folder` holds the model's weights.
    """

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        super().__init__(opset_of(model), "fused#", WeightsFile(folder / ADDED_FILE))
        self.model = model
        self.folder = folder
        self.index = Index(model.graph, folder)

    def source(self, name: str) -> str:
        """Returns the tensor that `name` is only a copy of."""
        while (node := self.index.producers.get(name)) and (
            node.op_type == "Identity"
            or (node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT)
        ):
            name = node.input[0]
        return name

    def values(self, name: str) -> Array | None:
        """Returns the values of a constant, or of a copy of one."""
        return self.index.constant(self.source(name))

    def scalar(self, name: str) -> float | None:
        values = self.values(name)
        return None if values is None or values.size != 1 else float(values.item())

    def match(self, name: str, *patterns: Pattern) -> Captures | None:
        """Returns the captures of the first pattern that computes `name`."""
        for pattern in patterns:
            if (captures := self._match(name, pattern, {})) is not None:
                return captures
        return None

    def commit(self) -> None:
        """Applies the edits, and removes the nodes and weights that became unused."""
        graph = self.model.graph
        replaced = {name for node in self.nodes for name in node.output} - {""}
        kept = [node for node in graph.node if replaced.isdisjoint(node.output)]
        assign(graph.node, [*kept, *self.nodes])
        self.nodes = []
        self.add_weights_to(self.model)
        normalise(self.model)
        interface.strip_unused(self.model)
        remove_unused_weights(graph)
        self.index = Index(graph, self.folder)

    def _match(
        self, name: str, pattern: Pattern, captures: Captures
    ) -> Captures | None:
        name = self.source(name)
        if isinstance(pattern, float):
            return captures if self.scalar(name) == pattern else None
        if isinstance(pattern, str):
            fits = not pattern.startswith("#") or self.scalar(name) is not None
            is_same = captures.get(pattern, name) == name
            return captures | {pattern: name} if fits and is_same else None
        op_type, *operands = pattern
        node = self.index.producers.get(name)
        if node is None or node.op_type != op_type or len(node.input) < len(operands):
            return None
        orders = [list(node.input)]
        if op_type in _COMMUTATIVE:
            orders.append(orders[0][::-1])
        for inputs in orders:
            result: Captures | None = {op_type: name} | captures
            for operand, part in zip(inputs, operands, strict=False):
                result = result and self._match(operand, part, result)
            if result:
                return result
        return None
