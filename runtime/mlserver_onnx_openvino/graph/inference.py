"""Works out the types and ranks of tensors, beyond what ONNX's own inference does."""

import contextlib
from collections.abc import Mapping

import onnx
from onnx import NodeProto, TensorProto, helper

from . import operators
from .protos import Shape, attribute, graphs

_KEEPING_RANK = operators.SOFTMAXES | operators.names(
    "Transpose Identity Cast Concat Slice Sqrt Erf Tanh Sigmoid Relu Gelu IsNaN "
    "LayerNormalization DynamicQuantizeLinear QuantizeLinear DequantizeLinear"
)
_BROADCASTING = operators.names("Add Sub Mul Div Pow Where")


def infer(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy with the types and shapes that ONNX can work out."""
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError
    ):
        return onnx.shape_inference.infer_shapes(model)
    return model


def infer_from_inputs(
    model: onnx.ModelProto, known_types: Mapping[str, int]
) -> onnx.ModelProto:
    """Infers like `infer`, but trusts only the declared shapes of the inputs."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    # Shapes that an exporter noted may be those of the example that it traced.
    for graph in graphs(bare.graph):
        for value in [*graph.value_info, *graph.output]:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    bare.graph.ClearField("value_info")
    # Inference would take an input's default for its only value.
    inputs = {value.name for value in bare.graph.input}
    for index in reversed(range(len(bare.graph.initializer))):
        if bare.graph.initializer[index].name in inputs:
            del bare.graph.initializer[index]
    bare.graph.value_info.extend(
        helper.make_tensor_value_info(name, kind, None)
        for name, kind in known_types.items()
    )
    return infer(bare)


def evident_type(node: NodeProto, types: Mapping[str, int]) -> int | None:
    """Returns the type of the node's first output, where the operator alone shows it.

    ONNX's inference gives up after an operator of another domain.
    """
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
        return types.get(node.input[slot])
    return None


def evident_rank(node: NodeProto, shapes: Mapping[str, Shape]) -> int | None:
    """Returns the rank of the node's first output, where the operator alone shows it.

    In old opsets, ONNX's inference gives up at a Reshape to a computed shape.
    """
    op = node.op_type
    if op == "Reshape":
        target = shapes.get(node.input[-1], ())
        return target[0] if len(node.input) == 2 and len(target) == 1 else None
    ranks = [len(shapes[name]) for name in node.input if name in shapes]
    if not node.input or node.input[0] not in shapes:
        return None
    if op in _KEEPING_RANK or (
        op.startswith("Reduce") and attribute(node, "keepdims", 1)
    ):
        return ranks[0]
    if op in _BROADCASTING and len(ranks) == len(node.input):
        return max(ranks)
    is_product = op in ("MatMul", "MatMulInteger") and node.input[1] in shapes
    return max(ranks[:2]) if is_product and min(ranks[:2]) > 1 else None
