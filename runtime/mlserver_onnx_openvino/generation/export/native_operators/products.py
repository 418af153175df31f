"""Replaces the quantised products that conversion/products.py writes with ours."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from ....core.tensors import Array
from ....graph.editor import Editor
from ....graph.external_data import Place, is_external, place_of, set_place
from ....graph.fused import IN_INTEGERS, hadamard
from ....graph.protos import attribute
from ....native.library import DOMAIN, MATMUL
from ....native.packing import NIBBLE_BLOCK, pack_bytes, pack_nibbles
from ..fusion.projections import BLOCK_PRODUCT, INTEGER_PRODUCT

_LEVELS = ("QuantizeLinear", ("Div", "rotated", "largest"), "#step", "#zero")
_BY_ROWS = (
    "Mul",
    (INTEGER_PRODUCT, _LEVELS, "weights", "#step", "scales", "#zero", "#zero"),
    "largest",
)
_LARGEST = ("ReduceMax", ("Abs", "rotated"))
_ROTATED = ("Reshape", ("MatMul", ("Reshape", "x"), "rotation"), ("Shape", "x"))
_GATED = ("Mul", ("Mul", "gate", ("Sigmoid", "gate")), "up")


class _Product(NamedTuple):
    x: str
    weights: TensorProto
    scales: str
    bits: int
    rotation: int


def replace_products(editor: Editor) -> None:
    """Packs the weights where they lie, so that no second copy takes up the disk.

    No other graph may use the folder's weights afterwards.
    """
    stored = filter(is_external, editor.index.constants.values())
    tensors_at = Counter(map(place_of, stored))
    for node in editor.index.nodes:
        if product := _by_rows(editor, node) or _by_blocks(editor, node):
            tensor = product.weights
            place = place_of(tensor)
            is_own = tensors_at[place] == len(editor.index.readers(tensor.name)) == 1
            _replace(editor, node, product, place if is_own else None)
    editor.commit()


def _by_rows(editor: Editor, node: NodeProto) -> _Product | None:
    captures = node.op_type == "Mul" and editor.match(node.output[0], _BY_ROWS)
    if not captures:
        return None
    largest = editor.match(captures["largest"], _LARGEST)
    rotated = editor.match(captures["rotated"], _ROTATED)
    if not (largest and rotated and largest["rotated"] == captures["rotated"]):
        return None
    weights = editor.index.constants.get(captures["weights"])
    rotation = editor.values(rotated["rotation"])
    scales = editor.values(captures["scales"])
    if weights is None or rotation is None or scales is None:
        return None
    is_ours = (
        weights.data_type == TensorProto.UINT8
        and scales.shape == tuple(weights.dims[1:])
        and editor.scalar(captures["#step"]) == float(np.float32(1 / 127))
        and editor.scalar(captures["#zero"]) == 128
        and np.array_equal(rotation, hadamard(len(rotation)))
    )
    if not is_ours:
        return None
    return _Product(rotated["x"], weights, captures["scales"], 8, len(rotation))


def _by_blocks(editor: Editor, node: NodeProto) -> _Product | None:
    if node.op_type != BLOCK_PRODUCT or any(node.input[3:]):
        return None
    form = [attribute(node, key) for key in ("bits", "block_size", "accuracy_level")]
    weights = editor.index.constants.get(editor.source(node.input[1]))
    scales = editor.values(node.input[2])
    if form != [4, NIBBLE_BLOCK, IN_INTEGERS]:
        return None
    if weights is None or scales is None or scales.dtype != np.float32:
        return None
    return _Product(node.input[0], weights, node.input[2], 4, 1)


def _replace(
    editor: Editor, node: NodeProto, product: _Product, place: Place | None
) -> None:
    levels = editor.values(product.weights.name)
    scales = editor.values(product.scales)
    assert levels is not None and scales is not None
    if product.bits == 8:
        packed = pack_bytes(levels, scales)
    else:
        packed = pack_nibbles(levels, scales.reshape(len(levels), -1))
    halves = _gated_halves(editor, product)
    nothing = editor.weight(np.zeros(0, np.float32))
    editor.op(
        MATMUL,
        halves or product.x,
        _stored(editor, packed.weights, place),
        editor.weight(packed.block_scales),
        editor.weight(packed.column_scales),
        # `fold_norms` may fill in a norm's weights, its epsilon and an addend.
        nothing,
        nothing,
        outputs=[node.output[0], editor.name()],
        domain=DOMAIN,
        bits=product.bits,
        rotation=product.rotation,
        gated=int(bool(halves)),
        epsilon=0.0,
    )


def _gated_halves(editor: Editor, product: _Product) -> str | None:
    """If the input is the SwiGLU of one tensor's halves, this returns that tensor."""
    captures = editor.match(product.x, _GATED)
    split = editor.index.producers.get(captures["gate"]) if captures else None
    if not (captures and split and split.op_type == "Split"):
        return None
    has_both = list(split.output) == [captures["gate"], captures["up"]]
    return split.input[0] if has_both and attribute(split, "axis") == -1 else None


def _stored(editor: Editor, weights: Array, place: Place | None) -> str:
    """Adds the weights as an initializer. They overwrite `place` if they fit it."""
    if place is None or place.length != weights.nbytes:
        return editor.weight(weights)
    with (editor.folder / place.location).open("r+b") as file:
        file.seek(place.offset)
        file.write(weights.data)
    tensor = TensorProto(
        name=editor.name(), data_type=TensorProto.UINT8, dims=weights.shape
    )
    set_place(tensor, place)
    editor.weights.append(tensor)
    return str(tensor.name)
