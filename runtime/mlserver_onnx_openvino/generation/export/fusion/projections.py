"""Packs the matrix products that share an input, and holds a tied table once."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from ....core.tensors import Array
from ....graph.builder import MICROSOFT
from ....graph.editor import Editor
from ....graph.fused import multiply_by_transposed
from ....graph.protos import attribute, attributes

BLOCK_PRODUCT = "MatMulNBits"
INTEGER_PRODUCT = "MatMulIntegerToFloat"


class _Projection(NamedTuple):
    node: NodeProto
    # Of a quantised product, the weights, the scales and any zero points. Each has a
    # row for each column of the result.
    arrays: list[Array]
    bias: Array | None
    result: str


def is_projection(editor: Editor, node: NodeProto) -> bool:
    """Returns whether the node multiplies with a matrix of weights."""
    if node.op_type not in ("MatMul", "Gemm"):
        return node.op_type in (BLOCK_PRODUCT, INTEGER_PRODUCT)
    weights = editor.index.constants.get(editor.source(node.input[1]))
    return weights is not None and len(weights.dims) == 2


def pack_projections(editor: Editor) -> None:
    """Q, K and V become one product, and so do an MLP's gate and up projections."""
    groups = defaultdict[Hashable, list[_Projection]](list)
    for node in editor.index.nodes:
        if projection := _read(editor, node):
            shapes = tuple((a.shape[1:], a.dtype) for a in projection.arrays)
            variant = tuple(sorted((attributes(node) | {"N": 0}).items()))
            has_bias = projection.bias is not None
            key = editor.source(node.input[0]), shapes, variant, has_bias
            groups[key].append(projection)
    for group in groups.values():
        if len(group) > 1:
            _pack(editor, group)
    editor.commit()


def share_tied_table(editor: Editor) -> None:
    """An export has the embeddings a second time, transposed, for the logits.

    Both become views of one place in the file. The provider packs the product's view
    and unmaps it, and of the other it reads only the rows of the tokens that occur.
    """
    gathers = [n for n in editor.index.readers("input_ids") if n.op_type == "Gather"]
    table = editor.values(gathers[0].input[0]) if gathers else None
    if table is None or table.ndim != 2:
        return
    stored = editor.index.constants[editor.source(gathers[0].input[0])]
    for node in editor.index.nodes:
        if node.op_type != "MatMul":
            continue
        transposed = editor.match(node.input[1], ("Transpose", "table"))
        weights = editor.values(node.input[1])
        if (transposed and transposed["table"] == stored.name) or (
            weights is not None and _is_transposed(weights, table)
        ):
            view = editor.view(stored)
            multiply_by_transposed(editor, node.input[0], view, node.output)
    editor.commit()


def _is_transposed(weights: Array, table: Array) -> bool:
    # Comparing in strips keeps both sides in the CPU's cache.
    strips = (slice(start, start + 256) for start in range(0, len(table), 256))
    return weights.shape == table.shape[::-1] and all(
        np.array_equal(weights[:, strip].T, table[strip]) for strip in strips
    )


def _read(editor: Editor, node: NodeProto) -> _Projection | None:
    is_packable = node.op_type in ("MatMul", BLOCK_PRODUCT) and not any(node.input[4:])
    if not (is_packable and is_projection(editor, node)):
        return None
    operands = [editor.values(name) for name in node.input[1:] if name]
    arrays = [array for array in operands if array is not None]
    if len(arrays) < len(operands):
        return None
    if node.op_type == BLOCK_PRODUCT:
        columns = attribute(node, "N")
        arrays[1:] = [array.reshape(columns, -1) for array in arrays[1:]]
    else:
        arrays = [arrays[0].T]
    result = node.output[0]
    match editor.index.readers(result):
        case [reader] if reader.op_type == "Add":
            left, right = reader.input
            other = right if left == result else left
            bias = editor.values(other)
            if bias is not None and bias.shape == (len(arrays[0]),):
                return _Projection(node, arrays, bias, reader.output[0])
    return _Projection(node, arrays, None, result)


def _pack(editor: Editor, group: list[_Projection]) -> None:
    first = group[0].node
    widths = [len(each.arrays[0]) for each in group]
    parts = list(zip(*(each.arrays for each in group), strict=True))
    if first.op_type == BLOCK_PRODUCT:
        joined = [editor.weight(np.concatenate(arrays)) for arrays in parts]
        variant: dict[str, Any] = attributes(first) | {"N": sum(widths)}
        packed = editor.op(
            BLOCK_PRODUCT, first.input[0], *joined, domain=MICROSOFT, **variant
        )
    else:
        weights = np.concatenate([array.T for array in parts[0]], axis=1)
        packed = editor.op("MatMul", first.input[0], editor.weight(weights))
    if biases := [each.bias for each in group if each.bias is not None]:
        packed = editor.op("Add", packed, editor.weight(np.concatenate(biases)))
    results = [each.result for each in group]
    editor.op("Split", packed, editor.ints(*widths), outputs=results, axis=-1)
