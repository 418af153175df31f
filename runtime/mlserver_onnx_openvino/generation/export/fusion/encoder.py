"""Fuses the attention of an encoder of features, in which each frame sees all others.

An export scales the queries twice and the keys once, and writes out every head's
scores. OpenVINO fuses an attention best in its plainest form, with fixed sizes. The CPU
provider needs its own operator.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto

from ....graph import storage
from ....graph.builder import MICROSOFT
from ....graph.editor import Editor
from ....graph.protos import attribute, bodies
from ...layout import FeatureInput

# These orders of the axes put the heads before the frames, and for keys the frames
# last.
_BY_HEAD = [0, 2, 1, 3]
_BY_HEAD_TRANSPOSED = [0, 2, 3, 1]
_PRODUCTS = ("MatMul", ("Softmax", ("MatMul", "queries", "keys")), "values")


class _Attention(NamedTuple):
    # These three have the axes of the batch, the frames and the width.
    queries: str
    keys: str
    values: str
    scale: float
    head_size: int


def simplify_attention(
    model: onnx.ModelProto, folder: Path, features: FeatureInput
) -> None:
    """Gives each attention the form for OpenVINO, and the graph a batch of one."""
    editor = Editor(model, folder)
    op = editor.op
    for node, attention in _attentions(editor):
        heads = editor.ints(0, 0, -1, attention.head_size)
        queries = op(
            "Mul", attention.queries, editor.weight(np.float32(attention.scale))
        )
        queries = op("Transpose", op("Reshape", queries, heads), perm=_BY_HEAD)
        keys = op("Reshape", attention.keys, heads)
        keys = op("Transpose", keys, perm=_BY_HEAD_TRANSPOSED)
        values = op("Transpose", op("Reshape", attention.values, heads), perm=_BY_HEAD)
        weights = op("Softmax", op("MatMul", queries, keys), axis=-1)
        result = op("Transpose", op("MatMul", weights, values), perm=_BY_HEAD)
        op("Reshape", result, editor.ints(0, 0, -1), outputs=node.output)
    editor.commit()
    (shape,) = (
        value.type.tensor_type.shape
        for value in model.graph.input
        if value.name == features.name
    )
    for dimension, size in zip(shape.dim, (1, *features.shape), strict=False):
        dimension.dim_value = size


def fuse_for_cpu(path: Path, width: int) -> None:
    """Rewrites a prepared graph's file. `width` is that of all heads together."""
    model = onnx.load(path, load_external_data=False)
    editor = Editor(model, path.parent)
    for node, attention in _attentions(editor):
        editor.op(
            "MultiHeadAttention",
            attention.queries,
            attention.keys,
            attention.values,
            outputs=node.output,
            domain=MICROSOFT,
            num_heads=width // attention.head_size,
            scale=attention.scale,
        )
    editor.commit()
    storage.save(model, path)


def _attentions(editor: Editor) -> Iterator[tuple[NodeProto, _Attention]]:
    """Yields each attention without a mask, and the node that gives its result."""
    if any(map(bodies, editor.index.nodes)):
        return
    for node in editor.index.nodes:
        captures = editor.match(node.output[0], ("Reshape", ("Transpose", _PRODUCTS)))
        if not (captures and node.op_type == "Reshape"):
            continue
        producers = editor.index.producers
        if attribute(producers[captures["Softmax"]], "axis") not in (-1, 3):
            continue
        if attribute(producers[captures["Transpose"]], "perm") != _BY_HEAD:
            continue
        queries = _unsplit(editor, captures["queries"], _BY_HEAD)
        keys = _unsplit(editor, captures["keys"], _BY_HEAD_TRANSPOSED)
        values = _unsplit(editor, captures["values"], _BY_HEAD)
        if queries and keys and values and values.factor == 1:
            scale = queries.factor * keys.factor
            yield (
                node,
                _Attention(
                    queries.name, keys.name, values.name, scale, queries.head_size
                ),
            )


class _Projection(NamedTuple):
    name: str
    factor: float
    head_size: int


def _unsplit(editor: Editor, name: str, order: list[int]) -> _Projection | None:
    """Follows a tensor back through its scalings and its split into heads."""
    name, outer_factor = _unscaled(editor, name)
    captures = editor.match(name, ("Transpose", ("Reshape", "x", "shape")))
    if not captures or attribute(editor.index.producers[name], "perm") != order:
        return None
    sizes = editor.index.producers.get(captures["shape"])
    is_joined = sizes is not None and sizes.op_type == "Concat"
    last = editor.values(sizes.input[-1] if sizes and is_joined else captures["shape"])
    if last is None or last[-1] <= 0:
        return None
    name, inner_factor = _unscaled(editor, captures["x"])
    return _Projection(name, outer_factor * inner_factor, int(last[-1]))


def _unscaled(editor: Editor, name: str) -> tuple[str, float]:
    if captures := editor.match(name, ("Mul", "x", "#factor")):
        factor = editor.scalar(captures["#factor"])
        assert factor is not None
        return captures["x"], factor
    return editor.source(name), 1
