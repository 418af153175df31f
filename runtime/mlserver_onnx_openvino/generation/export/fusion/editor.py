"""Finds patterns in a graph without loops or branches, and replaces its nodes."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ....core.tensors import Array
from ....verification.graph import interface, storage
from ....verification.graph.normalise import normalise
from ....verification.graph.protos import assign, attribute, names_read

MICROSOFT = "com.microsoft"
# An operator with its first operands, a constant's value, or a name to capture a tensor
# under. A name that starts with "#" takes only a constant with one value.
Pattern: TypeAlias = "tuple[Any, ...] | float | str"
# The captured tensors. Each operator's result is there too, under the operator's name.
Found = dict[str, str]
_COMMUTATIVE = ("Add", "Mul")
_numbers = itertools.count()


class NoMatch(Exception):
    """The graph does not have the form that a rewrite needs. The text says where."""


class Editor:
    """Edits a normalised model whose floats are all FP32. `commit` applies the edits.

    Until then, look-ups see the graph as it was. `folder` holds the model's weights.
    """

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.model = model
        self.folder = folder
        self._added: list[NodeProto] = []
        self._index()

    def source(self, name: str) -> str:
        """The tensor that `name` is a mere copy of."""
        while (node := self.producers.get(name)) and (
            node.op_type == "Identity"
            or (node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT)
        ):
            name = node.input[0]
        return name

    def constant(self, name: str) -> Array | None:
        tensor = self.tensors.get(self.source(name))
        return None if tensor is None else storage.values_of(tensor, self.folder)

    def scalar(self, name: str) -> float | None:
        values = self.constant(name)
        return None if values is None or values.size != 1 else float(values.item())

    def match(self, name: str, *patterns: Pattern) -> Found | None:
        """The captures of the first pattern that computes `name`."""
        results = (self._match(name, pattern, {}) for pattern in patterns)
        return next((found for found in results if found is not None), None)

    def downstream(self, names: Iterable[str]) -> set[str]:
        reached = set(names)
        for node in self.nodes:
            if not reached.isdisjoint(node.input):
                reached.update(node.output)
        return reached - {""}

    def op(
        self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Adds a node. It takes the place of whatever gave its `outputs` before."""
        outputs = outputs or [self.name()]
        self._added.append(
            helper.make_node(op_type, inputs, outputs, self.name(), **attributes)
        )
        return outputs[0]

    def store(self, values: Array) -> str:
        tensor = storage.add(values, self.name(), self.folder)
        self.model.graph.initializer.append(tensor)
        return str(tensor.name)

    def ints(self, *values: int) -> str:
        return self.store(np.array(values, np.int64))

    def name(self) -> str:
        return f"fused#{next(_numbers)}"

    def commit(self) -> None:
        """This also removes the nodes and the weights that nothing needs any more."""
        model = self.model
        graph = self.model.graph
        taken = {name for node in self._added for name in node.output} - {""}
        kept = [node for node in self.nodes if taken.isdisjoint(node.output)]
        if any(node.domain == MICROSOFT for node in self._added):
            model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        assign(graph.node, [*kept, *self._added])
        self._added = []
        normalise(model)
        interface.strip_unused(model)
        read = {name for node in graph.node for name in names_read(node)}
        assign(graph.initializer, [t for t in graph.initializer if t.name in read])
        self._index()

    def _index(self) -> None:
        self.nodes = list(self.model.graph.node)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers = defaultdict[str, list[NodeProto]](list)
        self.tensors = {tensor.name: tensor for tensor in self.model.graph.initializer}
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)
            if node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                if isinstance(value, float | int | list):
                    value = numpy_helper.from_array(np.array(value))
                if isinstance(value, TensorProto):
                    self.tensors[node.output[0]] = value

    def _match(self, name: str, pattern: Pattern, found: Found) -> Found | None:
        name = self.source(name)
        if isinstance(pattern, float):
            return found if self.scalar(name) == pattern else None
        if isinstance(pattern, str):
            fits = not pattern.startswith("#") or self.scalar(name) is not None
            is_same = found.get(pattern, name) == name
            return found | {pattern: name} if fits and is_same else None
        op_type, *operands = pattern
        node = self.producers.get(name)
        if node is None or node.op_type != op_type or len(node.input) < len(operands):
            return None
        orders = [node.input, node.input[::-1]][: 1 + (op_type in _COMMUTATIVE)]
        for inputs in orders:
            result: Found | None = {op_type: name} | found
            for operand, part in zip(inputs, operands, strict=False):
                result = result and self._match(operand, part, result)
            if result:
                return result
        return None
