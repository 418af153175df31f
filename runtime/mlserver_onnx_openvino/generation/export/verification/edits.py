"""Removes from a decoder the work whose result no step needs."""

from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, helper

from ....engine.sessions import ALIAS
from ....graph import interface
from ....graph.editing import Additions, become, rewrite
from ....graph.index import Graph
from ....graph.operators import names
from ....graph.protos import assign
from ....verification.guards.floats import replaces_nan_row
from ...layout import LOGITS, LOGITS_TO_KEEP, CacheLayout, CacheTensor
from .attention import AttentionRewriter

# After the last layer, these operators treat each position separately if their other
# operand is a constant.
_BY_POSITION = names("Identity Cast Add Sub Mul Div Tanh")
_POSITIONS = "position_ids"
_TO_THE_END = 2**31 - 1


def streamline(
    model: onnx.ModelProto, folder: Path, layout: CacheLayout, rewrites_attention: bool
) -> None:
    """Edits the graph to give only the requested logits and the new cache entries."""
    graph = Graph(model, folder, {})
    head = _language_head(graph)
    attention = AttentionRewriter(graph, layout) if rewrites_attention else None

    positions = _position_look_up(graph, layout) if attention else None

    def edit(node: NodeProto, add: Additions) -> None:
        if replaces_nan_row(graph, node):
            # No row of ours is all masked, as each token attends to itself.
            become(node, "Identity", node.input[2])
        elif head and node.name == head.name:
            node.input[0] = _last_positions(node.input[0], add)
        elif positions and node.name == positions.name:
            node.input[1] = _POSITIONS
            ids = helper.make_tensor_value_info(
                _POSITIONS, TensorProto.INT64, [None] * 2
            )
            model.graph.input.append(ids)
        elif attention:
            attention.edit(node, add)

    rewrite(model.graph, graph.opset, edit)
    if attention:
        model.graph.input.extend(attention.added_inputs)
    _trim_outputs(model, graph, layout, has_head=head is not None)
    model.graph.input.append(
        helper.make_tensor_value_info(LOGITS_TO_KEEP, TensorProto.FLOAT, [None])
    )
    interface.strip_unused(model)


def _position_look_up(graph: Graph, layout: CacheLayout) -> NodeProto | None:
    """Finds a look-up of positions by the cache's width, which padding would shift."""
    if not layout.features or _POSITIONS in graph.inputs:
        return None
    from_tokens = graph.downstream(["input_ids"], lambda node: node.op_type != "Shape")
    candidates = [
        node
        for node in graph.nodes
        if node.op_type == "Gather" and node.input[1] not in from_tokens
        if node.input[0] not in graph.varying and graph.rank(node.input[0]) == 2
        if graph.shapes[node.input[0]][0] == layout.positions
    ]
    return candidates[0] if len(candidates) == 1 else None


def _language_head(graph: Graph) -> NodeProto | None:
    """Finds the matrix product that turns each position's state into its logits."""
    name = ALIAS + LOGITS
    while node := graph.producers.get(name):
        is_plain = graph.varying.isdisjoint(node.input[1:])
        if len(graph.users([name])) > 1 or not is_plain:
            break
        if node.op_type in ("MatMul", "MatMulNBits"):
            return node if graph.rank(node.input[0]) in (3, None) else None
        if node.op_type not in _BY_POSITION:
            break
        name = node.input[0]
    return None


def _trim_outputs(
    model: onnx.ModelProto, graph: Graph, layout: CacheLayout, has_head: bool
) -> None:
    """Trims the outputs to the new entries, so that the rest is not copied."""
    past = {ALIAS + t.name: t for t in layout.past if t.name in graph.inputs}
    nodes = []
    for node in model.graph.node:
        add = Additions(graph.opset)
        result = node.output[0]
        if result in past:
            node.input[0] = _new_entries(graph, node.input[0], past[result], add)
        elif result == ALIAS + LOGITS and not has_head and graph.rank(result) == 3:
            node.input[0] = _last_positions(node.input[0], add)
        nodes += [*add.nodes, node]
    assign(model.graph.node, nodes)


def _new_entries(graph: Graph, name: str, tensor: CacheTensor, add: Additions) -> str:
    while (node := graph.producers.get(name)) and node.op_type == "Identity":
        name = node.input[0]
    if node and node.op_type == "Concat" and node.input[:-1] == [tensor.name]:
        return str(node.input[1])
    tokens = next(name for name in graph.inputs if name.endswith("input_ids"))
    count = add.op("Gather", add.op("Shape", tokens), add.ints(1))
    return _tail(name, tensor.length_axis, add.op("Neg", count), add)


def _last_positions(name: str, add: Additions) -> str:
    return _tail(name, 1, add.op("Neg", add.op("Shape", LOGITS_TO_KEEP)), add)


def _tail(name: str, axis: int, start: str, add: Additions) -> str:
    return add.op("Slice", name, start, add.ints(_TO_THE_END), add.ints(axis))
