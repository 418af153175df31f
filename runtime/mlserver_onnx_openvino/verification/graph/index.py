"""An index of an ONNX graph, with the look-ups that the guards need."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ...core.tensors import Array
from . import operators, storage
from .inference import evident_rank, evident_type, infer_from_inputs
from .operators import INTEGERS
from .protos import (
    Shape,
    all_nodes,
    attribute,
    bodies,
    graphs,
    opset_of,
    shape_of,
    tensor_type,
)

_CONSTANT_DTYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


class Graph:
    """The nodes, types, shapes and constants of a normalised model, by name.

    It describes the model as it was when the index was made. `folder` holds the model's
    weights, and `known_types` has any types that ONNX cannot work out by itself.
    """

    def __init__(
        self, model: onnx.ModelProto, folder: Path, known_types: Mapping[str, int]
    ) -> None:
        self._folder = folder
        self.opset = opset_of(model)
        graph = (inferred := infer_from_inputs(model, known_types)).graph
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        # In an order in which they can run, with those of loops and branches.
        self.nodes = list(all_nodes(inferred.graph))
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.input):
                if name:
                    self.consumers[name].append((node, slot))
        # The loop or branch that each output of a nested graph goes to.
        self._owners = {
            value.name: node
            for node in self.nodes
            for body in bodies(node)
            for value in body.output
        }
        self.types: dict[str, int] = {}
        self.shapes: dict[str, Shape] = {}
        # Each dimension's size, or a symbol that only equal dimensions share, or "".
        self.dimensions: dict[str, tuple[int | str, ...]] = {}
        # Sequences, maps and optionals.
        self.containers: set[str] = set()
        self._constants: dict[str, TensorProto] = {}
        self._read_values(graph)
        self.integer_constants = {
            name: values
            for name in self._constants
            if self.types[name] in operators.WIDE_INTEGERS
            or (self.types[name] in INTEGERS and not self._is_stored(name))
            if (values := self.constant(name)) is not None
        }
        # The tensors that depend on the inputs' values, not only on their shapes.
        self.from_values = self.downstream(self.inputs, _reads_values)
        # Any tensor that is not among these is the same in every run.
        self.varying = self.downstream(
            self.inputs,
            lambda node: _reads_values(node) or not self.is_static(node.input[0]),
        )

    def _read_values(self, outermost: onnx.GraphProto) -> None:
        for graph in graphs(outermost):
            for value in [*graph.value_info, *graph.output, *graph.input]:
                if value.type.WhichOneof("value") not in ("tensor_type", None):
                    self.containers.add(value.name)
                if kind := tensor_type(value).elem_type:
                    self.types[value.name] = kind
                if (shape := shape_of(value)) is not None:
                    self.shapes[value.name] = shape
                    self.dimensions[value.name] = tuple(
                        dim.dim_param if size is None else size
                        for size, dim in zip(
                            shape, tensor_type(value).shape.dim, strict=True
                        )
                    )
            for tensor in graph.initializer:
                if tensor.name not in self.inputs:
                    self._note_constant(tensor.name, tensor)
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute:
                held = helper.get_attribute_value(node.attribute[0])
                if dtype := _CONSTANT_DTYPES.get(node.attribute[0].name):
                    held = numpy_helper.from_array(np.array(held, dtype))
                if isinstance(held, TensorProto):
                    self._note_constant(node.output[0], held)
            elif node.output:
                self._note_evident(node, node.output[0])

    def _note_evident(self, node: NodeProto, name: str) -> None:
        if name not in self.types and (kind := evident_type(node, self.types)):
            self.types[name] = kind
        if name not in self.shapes and (rank := evident_rank(node, self.shapes)):
            self.shapes[name] = (None,) * rank
            self.dimensions[name] = ("",) * rank

    def _note_constant(self, name: str, tensor: TensorProto) -> None:
        self.types[name] = tensor.data_type
        self._constants[name] = tensor
        self.shapes[name] = (*tensor.dims,)
        self.dimensions[name] = (*tensor.dims,)

    def _is_stored(self, name: str) -> bool:
        return self._constants[name].data_location == TensorProto.EXTERNAL

    def constant(self, name: str) -> Array | None:
        """The values of an initializer or a Constant. Large ones are only mapped."""
        if name not in self._constants:
            return None
        return storage.values_of(self._constants[name], self._folder)

    def fill_of(self, node: NodeProto) -> Array:
        """The value of a ConstantOfShape."""
        value = attribute(node, "value")
        return (
            np.zeros(1, np.float32) if value is None else numpy_helper.to_array(value)
        )

    def exponent(self, node: NodeProto) -> float | None:
        """That of a Pow, if it is one constant."""
        values = self.constant(node.input[1])
        return float(values.item()) if values is not None and values.size == 1 else None

    def is_static(self, name: str) -> bool:
        return None not in self.shapes.get(name, (None,))

    def rank(self, name: str) -> int | None:
        return len(self.shapes[name]) if name in self.shapes else None

    def downstream(
        self,
        sources: Iterable[str],
        passes: Callable[[NodeProto], bool] = lambda _: True,
    ) -> set[str]:
        """`sources` and all that is computed from them, in and out of nested graphs."""
        reached = set(sources)
        pending = list(reached)
        while pending:
            name = pending.pop()
            users = [node for node, _ in self.consumers.get(name, []) if passes(node)]
            if name in self._owners:
                users.append(self._owners[name])
            for node in users:
                inner = [value.name for body in bodies(node) for value in body.input]
                fresh = {*node.output, *inner} - reached - {""}
                reached |= fresh
                pending += fresh
        return reached

    def users(self, names: Iterable[str]) -> list[tuple[NodeProto, int]]:
        """Each node that reads one of the tensors, and in which of its slots."""
        return [user for name in names for user in self.consumers.get(name, [])]


def _reads_values(node: NodeProto) -> bool:
    return node.op_type not in operators.MEASURING
