"""Has a decoder also give the attention of some heads to its encoder's result."""

import onnx
from onnx import NodeProto, TensorProto, helper

from ....engine.sessions import ALIAS
from ....graph.builder import Builder
from ....graph.index import Index
from ....graph.protos import opset_of
from ...layout import CROSS_ATTENTION, ENCODED, CacheLayout

# Older exports have one axis for the batch and the heads, and newer ones have two.
_HEADS_AXIS = -3


def expose_attention(model: onnx.ModelProto, layout: CacheLayout) -> bool:
    """Adds the output to a graph without a cache, unless it lacks the watched heads."""
    watched = layout.features.watched_heads if layout.features else ()
    layers = _cross_attentions(Index(model.graph))
    keys = next((each for each in layout.source if len(each.shape) == 4), None)
    heads = keys.shape[1] if keys else 0
    is_there = (layer < len(layers) and head < heads for layer, head in watched)
    if not (watched and all(is_there)):
        return False
    add = Builder(opset_of(model), "attention#")
    parts = [
        add.op("Gather", layers[layer], add.ints(head), axis=_HEADS_AXIS)
        for layer, head in watched
    ]
    joined = add.op("Concat", *parts, axis=_HEADS_AXIS)
    name = ALIAS + CROSS_ATTENTION
    add.op("Cast", joined, outputs=[name], to=TensorProto.FLOAT)
    model.graph.node.extend(add.nodes)
    model.graph.output.append(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    )
    return True


def _cross_attentions(graph: Index) -> list[str]:
    """Returns the weights of each attention whose values are the encoder's alone."""
    from_encoder = graph.downstream([ENCODED], lambda node: node.op_type != "Shape")
    ids = [name for name in graph.inputs if name.endswith("input_ids")]
    from_tokens = graph.downstream(ids, lambda node: node.op_type != "Shape")
    of_encoder_alone = from_encoder - from_tokens
    products = ("MatMul", "MatMulInteger")

    def weighs_the_encoder(softmax: NodeProto) -> bool:
        weights = graph.downstream(
            softmax.output, lambda node: node.op_type not in (*products, "Shape")
        )
        return any(
            node.op_type in products and node.input[1] in of_encoder_alone
            for node, _ in graph.users(weights)
        )

    softmaxes = (node for node in graph.nodes if node.op_type == "Softmax")
    return [node.output[0] for node in softmaxes if weighs_the_encoder(node)]
