"""The steps from an exported decoder to a fused one."""

from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, helper

from ....engine.sessions import ALIAS
from ....graph.editor import Editor, NoMatch
from ....graph.fused import ATTENTION, RMS_NORM
from ....graph.operators import names
from ....graph.protos import attribute, bodies, opset_of
from ...layout import LOGITS, LOGITS_TO_KEEP, CacheLayout
from .attention import fuse_attention, write_in_place
from .norms import fuse_norms, fuse_residuals
from .projections import (
    BLOCK_PRODUCT,
    INTEGER_PRODUCT,
    pack_projections,
    share_tied_table,
)

_OTHER_FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
_MIN_OPSET = 13
# In a decoder's last layer, these treat each position by itself.
_BY_POSITION = names(
    "Identity Cast Add Sub Mul Div Pow Sqrt Tanh Erf Sigmoid Relu Gelu FastGelu Split "
    f"MatMul FusedMatMul {BLOCK_PRODUCT} LayerNormalization SkipLayerNormalization "
    f"{RMS_NORM} Skip{RMS_NORM} {INTEGER_PRODUCT} Abs ReduceMax QuantizeLinear Shape"
)


def needs_cpu_provider(model: onnx.ModelProto) -> bool:
    """OpenVINO cannot batch the fused attention, and lacks the product in integers."""
    return any(
        node.op_type in (ATTENTION, INTEGER_PRODUCT) for node in model.graph.node
    )


def _is_fused(model: onnx.ModelProto) -> bool:
    return any(node.op_type == ATTENTION for node in model.graph.node)


def fuse(model: onnx.ModelProto, folder: Path, layout: CacheLayout) -> None:
    """Afterwards the graph writes its cache in place. Raises `NoMatch` if it cannot."""
    forms = {(t.shape, t.dtype, t.batch_axis, t.length_axis) for t in layout.past}
    shape, _, *axes = next(iter(forms))
    if layout.has_encoder or len(forms) > 1 or (len(shape), axes) != (4, [0, 2]):
        raise NoMatch("its cache has another layout")
    if opset_of(model) < _MIN_OPSET:
        raise NoMatch(f"its opset is older than {_MIN_OPSET}")
    editor = Editor(model, folder)
    was_fused = _is_fused(model)
    if not was_fused:
        _require_plain(editor)
        fuse_norms(editor)
        pack_projections(editor)
        fuse_attention(editor, layout)
    write_in_place(editor, layout)
    share_tied_table(editor)
    _keep_requested_positions(editor)
    if not was_fused:
        fuse_residuals(editor)


def _require_plain(editor: Editor) -> None:
    kinds = {tensor.data_type for tensor in editor.index.constants.values()}
    kinds |= {
        attribute(node, "to") for node in editor.index.nodes if node.op_type == "Cast"
    }
    if kinds & _OTHER_FLOATS:
        raise NoMatch("it does not compute in FP32")
    if any(map(bodies, editor.index.nodes)):
        raise NoMatch("it has a loop or a branch")


def _keep_requested_positions(editor: Editor) -> None:
    """After the last attention, only the positions whose logits are wanted matter."""
    activations = editor.index.downstream(["input_ids"])
    tail = {}
    *_, last = (node for node in editor.index.nodes if node.op_type == ATTENTION)
    after = editor.index.downstream(last.output[:1])
    pending = [ALIAS + LOGITS]
    while pending:
        name = pending.pop()
        node = editor.index.producers.get(name)
        if node and name in after and _is_by_position(editor, node):
            tail[node.name] = node
            pending += (name for name in node.input if name in after)
            after -= set(node.output)
    made = {name for node in tail.values() for name in node.output}
    start = editor.op("Neg", editor.op("Shape", LOGITS_TO_KEEP))
    rest = start, editor.ints(2**31 - 1), editor.ints(1)
    cuts: dict[str, str] = {}
    for node in tail.values():
        for slot, name in enumerate(node.input):
            if name in activations and name not in made:
                cuts[name] = cuts.get(name) or editor.op("Slice", name, *rest)
                node.input[slot] = cuts[name]
    new_input = helper.make_tensor_value_info(LOGITS_TO_KEEP, TensorProto.FLOAT, [None])
    editor.model.graph.input.append(new_input)
    editor.commit()


def _is_by_position(editor: Editor, node: NodeProto) -> bool:
    if node.op_type != "Reshape":
        return node.op_type in _BY_POSITION
    # The rotation of a quantised product flattens its input, and restores its shape.
    rotation = ("Reshape", ("MatMul", ("Reshape", "x")), ("Shape", "x"))
    readers = editor.index.readers(node.output[0])
    later = (r for first in readers for r in editor.index.readers(first.output[0]))
    return any(editor.match(each.output[0], rotation) for each in (node, *later))
