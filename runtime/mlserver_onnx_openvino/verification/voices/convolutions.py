"""Replaces a graph's convolutions along one axis with our operator."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto

from ...core.tensors import Array
from ...graph import storage
from ...graph.editor import Editor
from ...graph.protos import attribute, bodies, operand
from ...native.library import CONVOLUTION, DOMAIN
from ...native.packing import pack_filters

# The operator's block holds this many values: for each channel, at least a tile of the
# widest vectors and the reach of the taps.
_BLOCK_VALUES = 1 << 16
_TILE = 48
_DEFAULT_SLOPE = 0.01


class _Filters(NamedTuple):
    # The axes are the rows, the input's channels and the taps.
    values: Array
    padding: int
    dilation: int = 1
    phases: int = 1
    crop: int = 0


def replace_convolutions(source: Path, target: Path) -> bool:
    """Writes a changed copy of a prepared graph, if there is anything to change."""
    model = onnx.load(source, load_external_data=False)
    editor = Editor(model, source.parent)
    if any(map(bodies, editor.index.nodes)):
        return False
    for node in editor.index.nodes:
        if node.op_type in ("Conv", "ConvTranspose"):
            _replace(editor, node)
    if not editor.nodes:
        return False
    editor.commit()
    storage.save(model, target)
    return True


def _replace(editor: Editor, node: NodeProto) -> None:
    filters = _filters_of(editor, node)
    if filters is None:
        return
    rows, channels, taps = filters.values.shape
    bias: Array | None = np.zeros(rows // filters.phases, np.float32)
    if operand(node, 2):
        bias = editor.values(node.input[2])
    reach = (taps - 1) * filters.dilation
    if bias is None or channels * (_TILE + reach) > _BLOCK_VALUES:
        return
    x = node.input[0]
    slope = 1.0
    if (before := editor.index.producers.get(x)) and before.op_type == "LeakyRelu":
        x = before.input[0]
        slope = attribute(before, "alpha", _DEFAULT_SLOPE)
    result = node.output[0]
    keeps_shape = rows == channels and filters.phases == 1
    sums = [
        reader.output[0]
        for reader in editor.index.readers(result)
        if keeps_shape and reader.op_type == "Add" and set(reader.input) == {x, result}
    ]
    editor.op(
        CONVOLUTION,
        x,
        editor.weight(pack_filters(filters.values)),
        editor.weight(bias.repeat(filters.phases)),
        outputs=[sums[0] if sums else result, editor.name()],
        domain=DOMAIN,
        dilation=filters.dilation,
        padding=filters.padding,
        slope=slope,
        phases=filters.phases,
        crop=filters.crop,
        adds_input=len(sums[:1]),
    )


def _filters_of(editor: Editor, node: NodeProto) -> _Filters | None:
    """Returns None unless the result is as long as the input, times any stride."""
    weights = editor.values(node.input[1])
    if weights is None or weights.ndim != 3 or weights.dtype != np.float32:
        return None
    plain = {
        "group": 1,
        "auto_pad": b"NOTSET",
        "output_padding": [0],
        "output_shape": [],
    }
    if any(attribute(node, name, value) != value for name, value in plain.items()):
        return None
    (stride,) = attribute(node, "strides", [1])
    (dilation,) = attribute(node, "dilations", [1])
    before, after = attribute(node, "pads", [0, 0])
    taps = weights.shape[2]
    if node.op_type == "Conv":
        keeps_length = stride == 1 and before + after == (taps - 1) * dilation
        return _Filters(weights, before, dilation) if keeps_length else None
    if dilation != 1 or taps != 2 * stride or not before == after == stride / 2:
        return None
    # A phase takes its second tap from the position before, and then its first.
    channels, outputs, _ = weights.shape
    by_phase = weights.reshape(channels, outputs, 2, stride)[:, :, ::-1]
    values = by_phase.transpose(1, 3, 0, 2).reshape(-1, channels, 2)
    return _Filters(values, 1, phases=stride, crop=before)
