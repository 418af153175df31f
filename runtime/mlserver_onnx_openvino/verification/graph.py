"""An ONNX graph with the look-ups that the guards need, and a way to add nodes."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..core.tensors import Array
from ..engine.sessions import ADDED
from . import operators

WIDE_INTEGERS = {
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.UINT32,
    TensorProto.UINT64,
}
INTEGERS = WIDE_INTEGERS | {
    TensorProto.INT8,
    TensorProto.INT16,
    TensorProto.UINT8,
    TensorProto.UINT16,
}

Shape = tuple[int | None, ...]


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph and all that are nested in it, outer ones first."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from graphs(body)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def shape_of(value: onnx.ValueInfoProto) -> Shape | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )


def infer(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the types and shapes that ONNX can work out."""
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError
    ):
        return onnx.shape_inference.infer_shapes(model)
    return model


class Graph:
    """An index of a model's nodes, types and shapes. It omits nodes added later."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self.nodes = [node for graph in graphs(model.graph) for node in graph.node]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.input):
                if name:
                    self.consumers[name].append((node, slot))
        self.types: dict[str, int] = {}
        self.shapes: dict[str, Shape] = {}
        self.integer_constants: dict[str, Array] = {}
        self._numbers = itertools.count()
        self._read_values()

    def _read_values(self) -> None:
        # Shapes that an exporter noted may be those of the example that it traced.
        bare = onnx.ModelProto()
        bare.CopyFrom(self.model)
        bare.graph.ClearField("value_info")
        for value in bare.graph.output:
            value.type.tensor_type.ClearField("shape")
        for graph in graphs(infer(bare).graph):
            for value in [*graph.value_info, *graph.output, *graph.input]:
                if value.type.tensor_type.elem_type:
                    self.types[value.name] = value.type.tensor_type.elem_type
                if (shape := shape_of(value)) is not None:
                    self.shapes[value.name] = shape
            for tensor in graph.initializer:
                self._note_constant(tensor.name, tensor)
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute:
                held = helper.get_attribute_value(node.attribute[0])
                if node.attribute[0].name in ("value_int", "value_ints"):
                    held = numpy_helper.from_array(np.array(held, np.int64))
                if isinstance(held, TensorProto):
                    self._note_constant(node.output[0], held)
            elif node.output and (kind := self._evident_type(node)):
                self.types.setdefault(node.output[0], kind)

    def _note_constant(self, name: str, tensor: TensorProto) -> None:
        self.types[name], self.shapes[name] = tensor.data_type, tuple(tensor.dims)
        if (
            tensor.data_type in INTEGERS
            and tensor.data_location != TensorProto.EXTERNAL
        ):
            self.integer_constants[name] = numpy_helper.to_array(tensor)

    def _evident_type(self, node: NodeProto) -> int | None:
        """ONNX's inference gives up after an operator of another domain."""
        op = node.op_type
        if op == "Cast":
            return int(attribute(node, "to"))
        if op in operators.MEASURING | operators.LOCATING:
            return TensorProto.INT64
        if op in operators.COMPARING:
            return TensorProto.BOOL
        slot = 1 if op in ("Where", "CastLike") else 0
        keeps_type = op in operators.ELEMENTWISE | operators.GROWING or op == "Range"
        if keeps_type or operators.moves(node, slot):
            return self.types.get(node.input[slot])
        return None

    def is_static(self, name: str) -> bool:
        return None not in self.shapes.get(name, (None,))

    def downstream(
        self,
        sources: Iterable[str],
        passes: Callable[[NodeProto], bool] = lambda _: True,
    ) -> set[str]:
        """`sources` and all that is computed from them, in and out of nested graphs."""
        owners = {
            value.name: node
            for node in self.nodes
            for body in bodies(node)
            for value in body.output
        }
        reached, pending = set(sources), list(sources)
        while pending:
            name = pending.pop()
            users = [node for node, _ in self.consumers.get(name, []) if passes(node)]
            for node in [*users, *([owners[name]] if name in owners else [])]:
                inner = [value.name for body in bodies(node) for value in body.input]
                fresh = {*node.output, *inner} - reached
                reached |= fresh
                pending += fresh
        return reached

    def from_values(self) -> set[str]:
        """The tensors that depend on the inputs' values, not only on their shapes."""
        return self.downstream(
            self.inputs, lambda node: node.op_type not in operators.MEASURING
        )

    def rewrite(self, edit: Callable[[NodeProto, "Additions"], None]) -> None:
        """Offer each node to `edit`, and put what that adds in front of the node."""
        for index, graph in reversed(list(enumerate(graphs(self.model.graph)))):
            nodes = []
            for node in graph.node:
                additions = Additions(self._numbers, nested=index > 0)
                edit(node, additions)
                nodes += [*additions.nodes, node]
            if len(nodes) > len(graph.node):
                replace_nodes(graph, nodes)


def replace_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


class Additions:
    """Collects the nodes to insert before one node, and gives them unique names."""

    def __init__(self, numbers: Iterator[int], nested: bool) -> None:
        self._numbers = numbers
        self.nested = nested
        self.nodes: list[NodeProto] = []

    def op(self, op_type: str, *inputs: str, label: str = "", **attributes: Any) -> str:
        name = f"{ADDED}{label}{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def cast(self, name: str, to: int) -> str:
        return self.op("Cast", name, to=to)

    def constant(self, value: Any, kind: int) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(kind))
        return self.op("Constant", value=numpy_helper.from_array(array))
