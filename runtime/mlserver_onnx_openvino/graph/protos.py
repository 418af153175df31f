"""Small helpers for reading and editing ONNX's protobuf messages."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper

Shape = tuple[int | None, ...]

STANDARD_DOMAINS = ("", "ai.onnx")
ML_DOMAIN = "ai.onnx.ml"


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Returns a graph and all that are nested in it, outer ones first."""
    yield graph
    for node in graph.node:
        yield from nested_graphs(node)


def nested_graphs(node: NodeProto) -> Iterator[GraphProto]:
    for body in bodies(node):
        yield from graphs(body)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Returns each node, directly after the nodes that are nested in it."""
    for node in graph.node:
        for body in bodies(node):
            yield from all_nodes(body)
        yield node


def defined_in(graph: GraphProto) -> list[str]:
    names = [value.name for value in [*graph.input, *graph.initializer]]
    return names + [name for node in graph.node for name in node.output if name]


def names_read(node: NodeProto) -> set[str]:
    """Returns the node's inputs, and the outer tensors that the graphs nested in it
    use.
    """
    names = set(node.input)
    for body in bodies(node):
        read = {value.name for value in body.output}.union(*map(names_read, body.node))
        names |= read.difference(defined_in(body))
    return names - {""}


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    values = (helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    others = [a for a in node.attribute if a.name != name]
    assign(node.attribute, [*others, helper.make_attribute(name, value)])


def operand(node: NodeProto, slot: int) -> str:
    """Returns the name of an input, or "" if the node leaves it out."""
    return node.input[slot] if slot < len(node.input) else ""


def describe(node: NodeProto) -> str:
    return f"{node.op_type} node {node.name!r}"


def assign(repeated: Any, messages: Iterable[Any]) -> None:
    """Replace a repeated field's messages. The new ones may be among the old."""
    serialized = [message.SerializeToString() for message in messages]
    del repeated[:]
    for data in serialized:
        repeated.add().ParseFromString(data)


def opset_of(model: onnx.ModelProto) -> int:
    return max(
        int(o.version) for o in model.opset_import if o.domain in STANDARD_DOMAINS
    )


def tensor_type(value: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    """Returns the type of a tensor, or of the tensor that an optional holds."""
    if value.type.HasField("optional_type"):
        return value.type.optional_type.elem_type.tensor_type
    return value.type.tensor_type


def shape_of(value: onnx.ValueInfoProto) -> Shape | None:
    tensor = tensor_type(value)
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )


def remove_unused_weights(graph: GraphProto) -> None:
    needed = {value.name for value in graph.output}.union(*map(names_read, graph.node))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
