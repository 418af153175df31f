"""Finds where a request's values decide the sizes of tensors, and so the work."""

from collections.abc import Collection

from onnx import NodeProto, TensorProto

from ...graph import operators
from ...graph.index import Graph
from ...graph.protos import ML_DOMAIN, STANDARD_DOMAINS, bodies

# The operands whose values say how large a result is, or how much work it takes.
_SIZE_OPERANDS = {
    **dict.fromkeys(
        operators.names(
            "Expand Tile Reshape Pad OneHot Upsample Col2Im CenterCropPad AffineGrid "
            "DFT RoiAlign"
        ),
        (1,),
    ),
    **dict.fromkeys(
        operators.names("ConstantOfShape HannWindow HammingWindow BlackmanWindow"), (0,)
    ),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (0,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
}


def unbounded_reason(graph: Graph) -> str | None:
    """Returns why a small request could ask for any amount of time or memory, if it
    could.
    """
    for node in graph.nodes:
        is_foreign = node.domain not in (*STANDARD_DOMAINS, ML_DOMAIN)
        if node.op_type == "Loop" or (is_foreign and bodies(node)):
            return f"its graph has a {node.op_type}"
        slots = _SIZE_OPERANDS.get(node.op_type, ())
        if any(n in graph.from_values for i, n in enumerate(node.input) if i in slots):
            return f"a request's values set the size of a {node.op_type}"
    return None


def time_follows_shapes(graph: Graph) -> bool:
    """Returns False if a loop, a branch, a text or a value can decide a run's time."""
    if TensorProto.STRING in (graph.types.get(name) for name in graph.inputs):
        return False
    return not any(
        bodies(node)
        or node.domain not in (*STANDARD_DOMAINS, ML_DOMAIN)
        or _is_sized_by(graph, node, graph.from_values)
        for node in graph.nodes
    )


def sized_by(graph: Graph, values: Collection[str]) -> set[str]:
    """Returns the tensors whose shapes may depend on the values of the given ones."""
    sized = set[str]()
    values = set(values)
    # A result that has only dimensions of earlier tensors is sized as those are.
    settled = {d for name in graph.inputs for d in graph.dimensions.get(name, ())}
    for node in graph.nodes:
        inner = [value.name for body in bodies(node) for value in body.output]
        reads_one = not sized.isdisjoint([*node.input, *inner])
        reads_values = node.op_type not in operators.MEASURING
        if reads_one or (reads_values and not values.isdisjoint(node.input)):
            values.update(filter(None, node.output))
        is_suspect = reads_one or _is_sized_by(graph, node, values)
        for name in filter(None, node.output):
            free = {d for d in graph.dimensions.get(name, [""]) if isinstance(d, str)}
            if not is_suspect:
                settled |= free
            elif "" in free or not free <= settled:
                sized.add(name)
    return sized


def has_size_from(graph: Graph, values: Collection[str]) -> bool:
    """Returns whether a large number among these tensors could ask for as much work."""
    return any(_is_controlled_by(graph, node, values) for node in graph.nodes)


def _is_sized_by(graph: Graph, node: NodeProto, values: Collection[str]) -> bool:
    if node.op_type in operators.SIZED_BY_VALUES:
        return any(name in values for name in node.input)
    return _is_controlled_by(graph, node, values)


def _is_controlled_by(graph: Graph, node: NodeProto, values: Collection[str]) -> bool:
    return any(
        name in values
        and operators.is_control_operand(
            node,
            slot,
            graph.types.get(name, TensorProto.INT64) in operators.WIDE_INTEGERS,
        )
        for slot, name in enumerate(node.input)
    )
