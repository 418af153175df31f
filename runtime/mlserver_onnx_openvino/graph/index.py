"""Indexes of an ONNX graph, to look up its nodes and tensors by name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..core.tensors import Array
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


class Index:
    """The nodes and constants of a graph, including those of its nested graphs.

    It describes the graph as it was when the index was made. `folder` holds the weights
    that are stored outside the graph.
    """

    def __init__(self, graph: onnx.GraphProto, folder: Path = Path()) -> None:
        self.folder = folder
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        # The nodes are in an order in which they can run.
        self.nodes = list(all_nodes(graph))
        self.producers = {name: node for node in self.nodes for name in node.output}
        # Each node that reads a tensor, with the slot of that input.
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
        self.constants = {
            tensor.name: tensor
            for inner in graphs(graph)
            for tensor in inner.initializer
            if tensor.name not in self.inputs
        }
        for node in self.nodes:
            if (tensor := _constant_of(node)) is not None:
                self.constants[node.output[0]] = tensor

    def constant(self, name: str) -> Array | None:
        """Returns an initializer's or Constant's values. Large ones are only mapped."""
        if name not in self.constants:
            return None
        return storage.values_of(self.constants[name], self.folder)

    def readers(self, name: str) -> list[NodeProto]:
        return [node for node, _ in self.users([name])]

    def downstream(
        self,
        sources: Iterable[str],
        passes: Callable[[NodeProto], bool] = lambda _: True,
    ) -> set[str]:
        """Returns `sources` and all that follows from them, in nested graphs too."""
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
        """Returns each node that reads one of the tensors, with its slot."""
        return [user for name in names for user in self.consumers.get(name, [])]


class Graph(Index):
    """An index of a normalised model that also has the types and shapes of its tensors.

    `known_types` has any types that ONNX cannot infer by itself.
    """

    def __init__(
        self, model: onnx.ModelProto, folder: Path, known_types: Mapping[str, int]
    ) -> None:
        graph = infer_from_inputs(model, known_types).graph
        super().__init__(graph, folder)
        self.opset = opset_of(model)
        self.types: dict[str, int] = {}
        self.shapes: dict[str, Shape] = {}
        # Each dimension's size, or a symbol that only equal dimensions share, or "".
        self.dimensions: dict[str, tuple[int | str, ...]] = {}
        # The names of the sequences, maps and optionals.
        self.containers: set[str] = set()
        self._read_values(graph)
        self.integer_constants = {
            name: values
            for name in self.constants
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
        for name, tensor in self.constants.items():
            self.types[name] = tensor.data_type
            self.shapes[name] = tuple(tensor.dims)
            self.dimensions[name] = tuple(tensor.dims)
        for node in self.nodes:
            if node.output and node.op_type != "Constant":
                self._note_evident(node, node.output[0])

    def _note_evident(self, node: NodeProto, name: str) -> None:
        if name not in self.types and (kind := evident_type(node, self.types)):
            self.types[name] = kind
        if name not in self.shapes and (rank := evident_rank(node, self.shapes)):
            self.shapes[name] = (None,) * rank
            self.dimensions[name] = ("",) * rank

    def _is_stored(self, name: str) -> bool:
        return bool(self.constants[name].data_location == TensorProto.EXTERNAL)

    def fill_of(self, node: NodeProto) -> Array:
        """Returns the value of a ConstantOfShape."""
        value = attribute(node, "value")
        return (
            np.zeros(1, np.float32) if value is None else numpy_helper.to_array(value)
        )

    def exponent(self, node: NodeProto) -> float | None:
        """Returns the exponent of a Pow, if it is one constant."""
        values = self.constant(node.input[1])
        return float(values.item()) if values is not None and values.size == 1 else None

    def is_static(self, name: str) -> bool:
        return None not in self.shapes.get(name, (None,))

    def rank(self, name: str) -> int | None:
        return len(self.shapes[name]) if name in self.shapes else None


def _reads_values(node: NodeProto) -> bool:
    return node.op_type not in operators.MEASURING


def _constant_of(node: NodeProto) -> TensorProto | None:
    """Returns the tensor of a Constant node, or None for any other node."""
    if node.op_type != "Constant" or not node.attribute:
        return None
    value = helper.get_attribute_value(node.attribute[0])
    if dtype := _CONSTANT_DTYPES.get(node.attribute[0].name):
        return numpy_helper.from_array(np.array(value, dtype))
    return value if isinstance(value, TensorProto) else None
