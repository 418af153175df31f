"""Decides from the graph whether one row of a batch can affect another.

Probes alone cannot: a statistic across rows may matter only for values that no probe
has. So this follows the batch's axis through every node. Running the graph with two
numbers of rows shows which axis that is in each tensor.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from ...graph import operators
from ...graph.index import Graph
from ...graph.protos import describe, names_read
from ..tracing import Trace
from .axes import RowsMix, require_independent_axis

# Neither is 1, which broadcasts against any size.
ROW_COUNTS = (2, 3)
_REGROUPING = operators.names("Reshape Flatten Squeeze Unsqueeze")
# These only read the number of rows to make a tensor with as many.
_SIZING = operators.names("Reshape Expand ConstantOfShape Tile Range Slice Resize")
_SHAPE_ARITHMETIC = operators.names(
    "Gather Slice Concat Unsqueeze Squeeze Reshape Identity Cast Add Sub Mul Div "
    "Equal Where ReduceProd Split"
)


@dataclass(frozen=True)
class _Rows:
    """Where a tensor has its rows. Attention folds other axes into the batch's."""

    axis: int
    # How many times the axis goes through all the rows.
    repeats: int = 1


def reason_rows_mix(
    graph: Graph, nodes: Collection[NodeProto], traces: Sequence[Trace]
) -> str | None:
    """`traces` are of two requests that differ only in having `ROW_COUNTS` rows."""
    try:
        _RowFollower(graph, traces).follow(nodes)
    except RowsMix as reason:
        return str(reason)
    return None


class _RowFollower:
    def __init__(self, graph: Graph, traces: Sequence[Trace]) -> None:
        self._graph = graph
        self._traces = traces
        self._rows = dict.fromkeys(graph.inputs, _Rows(0))

    def follow(self, nodes: Collection[NodeProto]) -> None:
        graph = self._graph
        for node in nodes:
            self._require_no_use_of_count(node)
            for name in node.output:
                if name in graph.from_values and (
                    graph.consumers.get(name) or name in graph.outputs
                ):
                    self._rows[name] = self._rows_of_result(node, name)
        for name in graph.outputs:
            if self._rows.get(name, _Rows(0)) != _Rows(0):
                raise RowsMix(
                    f"output {name!r} does not have one row for each row of the inputs"
                )

    def _shape(self, name: str, trace: int = 0) -> tuple[int, ...]:
        fixed = tuple(size or 0 for size in self._graph.shapes.get(name, ()))
        return self._traces[trace].shapes.get(name, fixed)

    def _rows_of_result(self, node: NodeProto, name: str) -> _Rows:
        mixing = RowsMix(f"its rows depend on each other at {describe(node)}")
        few = self._shape(name, 0)
        many = self._shape(name, 1)
        if len(few) != len(many) or name in self._graph.containers:
            raise mixing
        axes = [axis for axis, size in enumerate(few) if size != many[axis]]
        if (
            len(axes) != 1
            or few[axes[0]] * ROW_COUNTS[1] != many[axes[0]] * ROW_COUNTS[0]
        ):
            raise mixing
        (axis,) = axes
        sources = {n: self._rows[n] for n in names_read(node) if n in self._rows}
        if node.op_type in _REGROUPING and node.input[0] in sources:
            source = sources[node.input[0]]
            ahead = (
                math.prod(self._shape(node.input[0])[: source.axis]) * source.repeats
            )
            repeats, rest = divmod(ahead, math.prod(few[:axis]) or 1)
            if rest or not repeats or few[axis] % (repeats * ROW_COUNTS[0]):
                raise mixing
            return _Rows(axis, repeats)
        layouts = {(r.repeats, self._shape(n)[r.axis]) for n, r in sources.items()}
        if self._picks_by_position(node):
            return _Rows(axis)
        if len(layouts) != 1 or min(layouts)[1] != few[axis]:
            raise mixing
        for source_name, rows in sources.items():
            shapes = [self._shape(operand) for operand in node.input]
            require_independent_axis(self._graph, node, source_name, rows.axis, shapes)
        return _Rows(axis, min(layouts)[0])

    def _picks_by_position(self, node: NodeProto) -> bool:
        """Exporters index a mask with a range over the rows. The probes check that."""
        return (
            node.op_type in operators.GATHERING
            and node.input[1] in self._graph.varying - self._graph.from_values
            and self._shape(node.input[1], 0) != self._shape(node.input[1], 1)
        )

    def _require_no_use_of_count(self, node: NodeProto) -> None:
        """The number of rows may size a tensor, but must not enter any value."""
        for slot, name in enumerate(node.input):
            few, many = (trace.values.get(name) for trace in self._traces)
            if few is None or many is None or few.shape != many.shape:
                continue
            if (few == many).all():
                continue
            sizes = node.op_type in _SIZING and (
                slot > 0 or node.op_type in ("ConstantOfShape", "Range")
            )
            on_shapes = node.op_type in _SHAPE_ARITHMETIC and (
                node.output[0] in self._traces[0].values
            )
            if not (sizes or on_shapes or node.op_type in operators.MEASURING):
                raise RowsMix(f"{describe(node)} computes with the number of rows")
