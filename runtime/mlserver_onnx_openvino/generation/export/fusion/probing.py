"""Learns a decoder's rotary tables and attention windows by running parts of it.

Exporters build these in many ways, and every kind of scaled rotary embedding has its
own formula. What they compute is simple to recognise, so we look only at that.
"""

import copy
from collections.abc import Sequence

import numpy as np
import onnx

from ....core.tensors import Array, Tensors
from ....engine.sessions import open_for_inspection
from ....graph import interface, storage
from ....graph.editor import Editor, NoMatch
from ....graph.protos import assign
from ...decoder import graph_values
from ...layout import CacheLayout
from .projections import is_projection

_TOKENS_PER_RUN = 2048
_MASK_ROWS = 4
# A score with this added has no weight after the softmax.
_HIDDEN = -1e4


class Part:
    """Runs the part of a decoder that computes some tensors, for one sequence."""

    def __init__(
        self, editor: Editor, layout: CacheLayout, names: Sequence[str]
    ) -> None:
        model = copy.deepcopy(editor.model)
        path = editor.folder / "part.onnx"
        assign(model.graph.output, [onnx.ValueInfoProto(name=n) for n in set(names)])
        interface.strip_unused(model)
        storage.save(model, path)
        self._session = open_for_inspection(path)
        self._layout = layout
        self._types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(
                value.type.tensor_type.elem_type
            )
            for value in model.graph.input
        }
        path.unlink()

    def run(self, cached: int, new: int) -> Tensors:
        values = graph_values(np.zeros((1, new), int), [cached], cached)
        for tensor in self._layout.past:
            if tensor.name in self._types:
                values[tensor.name] = np.zeros(
                    tensor.shape_for(1, cached), tensor.dtype
                )
        return self._session.run(
            {n: values[n].astype(kind, copy=False) for n, kind in self._types.items()}
        )


class Positions:
    """Raises `NoMatch` for what the fused attention would compute differently."""

    def __init__(self, editor: Editor, layout: CacheLayout) -> None:
        if not layout.positions:
            raise NoMatch("its config.json does not say how many positions it has")
        self._editor = editor
        self._layout = layout
        self._count = layout.positions
        products = (node for node in editor.index.nodes if is_projection(editor, node))
        # To compute one of these, whole layers would have to run.
        self._costly = editor.index.downstream(node.output[0] for node in products)
        self._tables: dict[tuple[str, str], list[str]] = {}
        self._windows: dict[str, int] = {}

    def rotary_tables(self, names: tuple[str, str]) -> list[str]:
        """Returns two constants, with the cosines and the sines of all positions."""
        if names not in self._tables:
            part = self._part(names)
            halves = {name: list[Array]() for name in names}
            for start in range(0, self._count, _TOKENS_PER_RUN):
                count = min(_TOKENS_PER_RUN, self._count - start)
                for name, rows in part.run(start, count).items():
                    first, second = np.split(rows.reshape(count, -1), 2, axis=1)
                    if not np.array_equal(first, second):
                        raise NoMatch("its rotary embedding has another form")
                    halves[name].append(first)
            self._tables[names] = [
                self._editor.weight(np.concatenate(halves[name])) for name in names
            ]
        return self._tables[names]

    def window(self, mask: str) -> int:
        """Returns how many tokens each attends to, with itself, or -1 for all."""
        hiding = ("Where", "mask", 0.0, "#hidden")
        while captures := self._editor.match(mask, hiding, ("Slice", "mask")):
            if mask not in self._costly:
                break
            if (
                "Where" in captures
                and (self._editor.scalar(captures["#hidden"]) or 0) > _HIDDEN
            ):
                break
            mask = captures["mask"]
        mask = self._editor.source(mask)
        if mask not in self._windows:
            self._windows[mask] = self._measure_window(mask)
        return self._windows[mask]

    def _measure_window(self, mask: str) -> int:
        part = self._part([mask])
        window = 0
        rows = min(_MASK_ROWS, self._count)
        for cached in (self._count - rows, (self._count - rows) // 2, 0):
            total = cached + rows
            values = part.run(cached, rows)[mask][..., :total]
            is_seen = values if values.dtype == bool else values == 0
            window = window or int(is_seen[..., -1, :].sum())
            distances = np.arange(cached, total)[:, None] - np.arange(total)
            expected = (distances >= 0) & (distances < window)
            is_binary = values.dtype == bool or (is_seen | (values <= _HIDDEN)).all()
            if not (is_binary and np.array_equal(is_seen.squeeze(), expected)):
                raise NoMatch("its attention's mask is not a causal window")
        return window if window < self._count else -1

    def _part(self, names: Sequence[str]) -> Part:
        if not self._costly.isdisjoint(names):
            raise NoMatch("each of its layers computes positions by itself")
        return Part(self._editor, self._layout, names)
