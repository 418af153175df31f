"""Finds the longest inputs that a graph's tables allow, such as 512 positions.

A longer request would fail anyway, but only after work and memory that grow with the
square of its length, and with an error that names a node instead of the input.

The graph shows a constant table that is cut or indexed by the shape of an input. Runs
then show which dimension that is. They use the graph only up to the table's first use,
so they are cheap.
"""

from collections.abc import Iterator
from pathlib import Path

from onnx import NodeProto

from ..engine.guards import LengthLimit
from ..engine.plan import CPU_GRAPH
from ..engine.sessions import RunFailure, Session, open_for_inspection
from ..graph import storage
from ..graph.index import Graph
from ..graph.interface import strip_unused
from ..graph.protos import attribute, remove_unused_weights
from .dimensions import FreeDimensions

_PARTIAL_GRAPH = "partial.onnx"
# Beyond this, even the part of the graph that is run could take too much memory.
_MAX_TABLE_LENGTH = 1 << 14
# Some models start to count positions at 2 or so.
_MAX_OFFSET = 4


def find_length_limits(
    graph: Graph, dimensions: FreeDimensions, folder: Path
) -> list[LengthLimit]:
    limits: list[LengthLimit] = []
    places = dimensions.places()
    groups = [(entry,) for entry in places]
    # Exporters often leave dimensions that have to be equal without a common name.
    by_axis: dict[int, list[object]] = {}
    for entry, ((_, axis), *_) in places.items():
        by_axis.setdefault(axis, []).append(entry)
    together = [tuple(entries) for entries in by_axis.values() if len(entries) > 1]
    for size, tensor in _tables(graph).items():
        try:
            session = _open_up_to(tensor, folder)
        except RunFailure:
            continue
        for group in [*groups, *together]:
            where = tuple(place for entry in group for place in places[entry])
            if any(set(known.places) & set(where) for known in limits):
                continue
            if longest := _longest(session, dimensions, group, size):
                # Another length, such as that of a cache, may use up some of the table.
                others = set(places) - set(group) - set(by_axis.get(0, ()))
                limits.append(LengthLimit(where, size if others else longest))
    return limits


def _tables(graph: Graph) -> dict[int, str]:
    """Returns the tensor in which each size of table is first used, smallest first."""
    first_uses: dict[int, str] = {}
    for node in graph.nodes:
        for size in _sizes_of_table(graph, node):
            if size not in first_uses and 1 < size <= _MAX_TABLE_LENGTH:
                first_uses[size] = _first_use(graph, node.output[0])
    return dict(sorted(first_uses.items()))


def _sizes_of_table(graph: Graph, node: NodeProto) -> Iterator[int]:
    if node.op_type not in ("Gather", "Slice"):
        return
    table, *operands = node.input
    follows_shapes = graph.from_values.isdisjoint(operands) and (
        not graph.varying.isdisjoint(operands)
    )
    shape = graph.shapes.get(table)
    if not (follows_shapes and shape) or table in graph.varying:
        return
    axes = [attribute(node, "axis", 0)]
    if node.op_type == "Slice":
        sliced_axes = graph.integer_constants.get(operands[2]) if operands[2:] else None
        axes = (
            list(range(len(shape)))
            if sliced_axes is None
            else sliced_axes.ravel().tolist()
        )
    yield from filter(None, (shape[axis % len(shape)] for axis in axes))


def _first_use(graph: Graph, name: str) -> str:
    """Returns the first tensor that combines this one with the values of a request."""
    mixed = graph.downstream([name]) & graph.from_values
    return next((n for node in graph.nodes for n in node.output if n in mixed), name)


def _open_up_to(tensor: str, folder: Path) -> Session:
    model = storage.read(folder / CPU_GRAPH)
    del model.graph.output[:]
    del model.graph.value_info[:]
    model.graph.output.add(name=tensor)
    strip_unused(model)
    remove_unused_weights(model.graph)
    storage.save(model, folder / _PARTIAL_GRAPH)
    return open_for_inspection(folder / _PARTIAL_GRAPH)


def _longest(
    session: Session, dimensions: FreeDimensions, group: tuple[object, ...], size: int
) -> int | None:
    """Returns the greatest length that runs, if that is about the table's size."""

    def runs(length: int) -> bool:
        try:
            session.run(dimensions.request(dict.fromkeys(group, length)))
        except RunFailure:
            return False
        return True

    # A graph may also fail on an odd length, so one failure proves nothing.
    if any(map(runs, (size + 1, size + 2, 2 * size))):
        return None
    return next(filter(runs, range(size, max(size - _MAX_OFFSET, 1), -1)), None)
