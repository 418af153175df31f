"""Rewrites attention so that it reads the cache without copying it.

An exported layer joins the cache with the new keys, repeats the result for each head of
a group, transposes it and scales it. Each of those copies the whole cache at every
step. Here the queries are grouped and scaled instead, and they are multiplied with the
cache and with the new keys separately. The same is done for the values.

Whatever does not have this form is left as it is, and still computes the same.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from ....graph.editing import Additions, become
from ....graph.index import Graph
from ....graph.protos import attribute
from ...layout import DECODER_MASK, CacheLayout, CacheTensor

_SWAP_LAST = [0, 1, 3, 2]
# The axes are those of the batch, the heads, the tokens and a head's width.
_LENGTH_AXIS = 2
_LAST_AXIS = 3
# Between the Unsqueeze and the Reshape that repeat the heads.
_GROUPED_RANK = 5


@dataclass(frozen=True)
class _View:
    """A tensor that holds nothing but a cache and its new entries."""

    tensor: CacheTensor
    new: str
    rank: int = 4
    repeats: int = 1
    is_transposed: bool = False
    # The operator and the operand of each scaling.
    factors: tuple[tuple[str, str], ...] = ()


class AttentionRewriter:
    """Pass `edit` to `rewrite`, and then give the graph the `added_inputs`."""

    def __init__(self, graph: Graph, layout: CacheLayout) -> None:
        self._graph = graph
        self._past = {
            tensor.name: tensor
            for tensor in layout.past
            if (len(tensor.shape), tensor.batch_axis) == (4, 0)
            and tensor.length_axis == _LENGTH_AXIS
        }
        self._has_mask = DECODER_MASK in graph.inputs or (
            "attention_mask" in graph.inputs and not layout.has_encoder
        )
        self.added_inputs: list[ValueInfoProto] = []
        self._views: dict[str, _View] = {}
        # Small tensors that all layers share, by what makes them.
        self._shared: dict[tuple[object, ...], str] = {}
        for node in graph.nodes:
            if node.input and (view := self._follow(node)):
                self._views[node.output[0]] = view

    def edit(self, node: NodeProto, add: Additions) -> None:
        if node.op_type not in ("Shape", "MatMul"):
            return
        view = self._views.get(node.input[-1])
        if view is None or view.rank == _GROUPED_RANK:
            return
        self._add = add
        if node.op_type == "Shape":
            self._write_shape(node, view)
            return
        left = node.input[0]
        for op_type, factor in view.factors:
            left = add.op(op_type, left, factor)
        product = self._scores if view.is_transposed else self._weighted_values
        become(node, "Identity", product(left, view))

    def _follow(self, node: NodeProto) -> _View | None:
        graph = self._graph
        op = node.op_type
        first = node.input[0]
        if op == "Concat" and first in self._past and len(node.input) == 2:
            is_on_length = attribute(node, "axis") % 4 == _LENGTH_AXIS
            return _View(self._past[first], node.input[1]) if is_on_length else None
        if (view := self._views.get(first)) is None:
            return None
        if op == "Identity" or (
            op == "Cast" and attribute(node, "to") == graph.types.get(first)
        ):
            return view
        if view.rank == _GROUPED_RANK:
            if op == "Expand" and (repeats := self._repeats(node.input[1])):
                return replace(view, repeats=repeats)
            return replace(view, rank=4) if op == "Reshape" else None
        if op == "Unsqueeze" and view.repeats == 1 and not view.is_transposed:
            axes = graph.constant(node.input[-1])
            axis_list = attribute(node, "axes") if axes is None else axes.tolist()
            return replace(view, rank=_GROUPED_RANK) if axis_list == [2] else None
        if op == "Transpose" and attribute(node, "perm") == _SWAP_LAST:
            return replace(view, is_transposed=not view.is_transposed)
        if op in ("Mul", "Div") and node.input[1] not in graph.from_values:
            is_scalar = set(graph.shapes.get(node.input[1], ())) <= {1, None}
            factors = (*view.factors, (op, node.input[1]))
            return replace(view, factors=factors) if is_scalar else None
        return None

    def _repeats(self, shape: str) -> int | None:
        """Returns the third of the sizes that an Expand is given, if that is a
        constant.
        """
        graph = self._graph
        while (node := graph.producers.get(shape)) and node.op_type != "Concat":
            if node.op_type not in ("Where", "Reshape"):
                return None
            shape = node.input[2 if node.op_type == "Where" else 0]
        if node is None or len(node.input) != _GROUPED_RANK:
            return None
        size = node.input[2]
        while (node := graph.producers.get(size)) and node.op_type == "Unsqueeze":
            size = node.input[0]
        value = graph.constant(size)
        return None if value is None else int(value.item())

    def _write_shape(self, node: NodeProto, view: _View) -> None:
        _, heads, _, width = view.tensor.shape
        sizes = [
            self._size_of(view.tensor.name, 0),
            self._ints(heads * view.repeats),
            self._total(),
            self._ints(width),
        ]
        if view.is_transposed:
            sizes = [sizes[axis] for axis in _SWAP_LAST]
        requested = sizes[attribute(node, "start", 0) : attribute(node, "end")]
        become(node, "Identity", self._once("Concat", *requested, axis=0))

    def _scores(self, queries: str, view: _View) -> str:
        add = self._add
        width = self._ints(view.tensor.shape[_LAST_AXIS])
        queries = self._grouped(queries, view, width)
        parts = [
            add.op("MatMul", queries, add.op("Transpose", keys, perm=_SWAP_LAST))
            for keys in (view.tensor.name, view.new)
        ]
        scores = add.op("Concat", *parts, axis=_LAST_AXIS)
        if not self._has_mask:
            scores = add.op("Add", scores, self._padding_bias(view.tensor))
        return self._ungrouped(scores, view, self._total())

    def _weighted_values(self, weights: str, view: _View) -> str:
        add = self._add
        total = self._total()
        weights = self._grouped(weights, view, total)
        bounds = self._ints(0), self._cached(), total
        parts = [
            add.op(
                "MatMul",
                add.op("Slice", weights, *bounds[i : i + 2], self._ints(_LAST_AXIS)),
                values,
            )
            for i, values in enumerate((view.tensor.name, view.new))
        ]
        width = self._ints(view.tensor.shape[_LAST_AXIS])
        return self._ungrouped(add.op("Add", *parts), view, width)

    def _grouped(self, name: str, view: _View, last: str) -> str:
        """Reshapes the heads that share their keys into further tokens of one head."""
        if view.repeats == 1:
            return name
        first = self._ints(0, view.tensor.shape[1], -1)
        return self._add.op("Reshape", name, self._once("Concat", first, last, axis=0))

    def _ungrouped(self, name: str, view: _View, last: str) -> str:
        if view.repeats == 1:
            return name
        first = self._ints(0, view.tensor.shape[1] * view.repeats, -1)
        return self._add.op("Reshape", name, self._once("Concat", first, last, axis=0))

    def _padding_bias(self, tensor: CacheTensor) -> str:
        """T5's decoder has no mask, and without one no sequence could join another."""
        if not self.added_inputs:
            add = self._add
            kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
            mask = helper.make_tensor_value_info(DECODER_MASK, kind, [None, None])
            self.added_inputs.append(mask)
            hidden = add.op("Sub", DECODER_MASK, add.constant(1, kind))
            large = add.constant(np.finfo(tensor.dtype).max / 4, kind)
            self._bias = add.on_axes("Unsqueeze", add.op("Mul", hidden, large), [1, 2])
        return self._bias

    def _cached(self) -> str:
        """All layers are given caches of one length, so the first one's stands in."""
        return self._size_of(next(iter(self._past)), _LENGTH_AXIS)

    def _total(self) -> str:
        tokens = next(name for name in self._graph.inputs if name.endswith("input_ids"))
        return self._once("Add", self._cached(), self._size_of(tokens, 1))

    def _size_of(self, name: str, axis: int) -> str:
        return self._once("Gather", self._once("Shape", name), self._ints(axis))

    def _ints(self, *values: int) -> str:
        if values not in self._shared:
            self._shared[values] = self._add.constant(values, TensorProto.INT64)
        return self._shared[values]

    def _once(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        key = (op_type, *inputs)
        if key not in self._shared:
            self._shared[key] = self._add.op(op_type, *inputs, **attributes)
        return self._shared[key]
