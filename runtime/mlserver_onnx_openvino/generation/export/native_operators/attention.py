"""Replaces ONNX Runtime's attention with ours, which takes tokens of any sequences."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ....engine.sessions import ALIAS
from ....graph import fused
from ....graph.editor import Editor, NoMatch
from ....graph.protos import assign, attribute, attributes, operand
from ....native.library import ATTENTION, DOMAIN
from ....native.pages import bytes_per_head
from ...layout import (
    LOGIT_INDICES,
    LOGITS,
    LOGITS_TO_KEEP,
    PAGE_TABLE,
    PAGES,
    TOKEN_POSITIONS,
    TOKEN_SEQUENCES,
    CacheLayout,
    CacheTensor,
)

_ADDED_INPUTS = {
    PAGES: (TensorProto.UINT8, 3),
    PAGE_TABLE: (TensorProto.INT32, 2),
    TOKEN_SEQUENCES: (TensorProto.INT32, 1),
    TOKEN_POSITIONS: (TensorProto.INT32, 1),
    LOGIT_INDICES: (TensorProto.INT64, 1),
}
_TOKEN_INPUTS = ("input_ids", "position_ids")
_KNOWN_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary")
}
# Any other attribute of ONNX Runtime's attention must be off.
_OFF = (0, -1, b"NONE")


def paged_layout(layout: CacheLayout) -> CacheLayout:
    """Returns the layout of a fused decoder, once it has our attention."""
    _, cached_heads, _, head_size = layout.past[0].shape
    layers = len(layout.past) // 2
    # With an odd number of heads, one head's pages use all sets of the CPU's cache.
    shape = (1, layers * cached_heads | 1, 1, bytes_per_head(head_size))
    pages = CacheTensor(PAGES, np.dtype(np.uint8), shape, 0, 2)
    return replace(layout, past=(pages,), is_paged=True)


def replace_attention(editor: Editor, layout: CacheLayout) -> None:
    """`layout` is that of the fused decoder. This changes no weights."""
    _, cached_heads, _, head_size = layout.past[0].shape
    nodes = [node for node in editor.index.nodes if node.op_type == fused.ATTENTION]
    for layer, node in enumerate(nodes):
        _replace(editor, node, layer * cached_heads, head_size)
    _gather_requested_positions(editor)
    graph = editor.model.graph
    assign(graph.output, [v for v in graph.output if v.name == ALIAS + LOGITS])
    graph.input.extend(
        helper.make_tensor_value_info(name, kind, [None] * rank)
        for name, (kind, rank) in _ADDED_INPUTS.items()
    )
    editor.commit()
    for value in graph.input:
        if value.name not in (*_TOKEN_INPUTS, *_ADDED_INPUTS):
            raise NoMatch(f"it reads {value.name!r} outside of its attention")


def _replace(editor: Editor, node: NodeProto, first_head: int, head_size: int) -> None:
    for name, value in attributes(node).items():
        if name not in _KNOWN_ATTRIBUTES and value not in _OFF:
            raise NoMatch(f"its attention has the attribute {name!r}")
    if any(node.input[fused.SINES_SLOT + 1 :]):
        raise NoMatch("its attention has a bias, sinks or positions of its own")
    qkv = node.input[0]
    if node.input[1]:
        qkv = editor.op("Concat", *node.input[:3], axis=-1)
    if attribute(node, "do_rotary", 0):
        tables = [operand(node, fused.COSINES_SLOT), operand(node, fused.SINES_SLOT)]
    else:
        tables = [editor.weight(np.zeros((0, 0), np.float32))] * 2
    editor.op(
        ATTENTION,
        *(qkv, PAGES, PAGE_TABLE, TOKEN_SEQUENCES, TOKEN_POSITIONS, *tables),
        outputs=[node.output[0], editor.name()],
        domain=DOMAIN,
        heads=attribute(node, "num_heads"),
        cached_heads=attribute(node, "kv_num_heads"),
        first_head=first_head,
        window=attribute(node, "local_window_size", -1),
        scale=attribute(node, "scale", 0) or head_size**-0.5,
        soft_cap=float(attribute(node, "softcap", 0)),
    )


def _gather_requested_positions(editor: Editor) -> None:
    """The positions that need logits are no longer the last ones of the run."""
    pattern = ("Slice", "x", ("Neg", ("Shape", "count")))
    for node in editor.index.nodes:
        captures = node.op_type == "Slice" and editor.match(node.output[0], pattern)
        if captures and captures["count"] == LOGITS_TO_KEEP:
            x = node.input[0]
            editor.op("Gather", x, LOGIT_INDICES, outputs=node.output, axis=1)
