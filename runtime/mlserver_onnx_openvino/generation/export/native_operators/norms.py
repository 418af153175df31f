"""Folds a decoder's RMS norms and residual sums into our products.

ONNX Runtime computes these one value at a time, which takes a tenth of a small model's
prefill.
"""

from onnx import NodeProto

from ....graph.editor import Editor
from ....graph.fused import RMS_NORM
from ....graph.protos import attribute, attributes, operand
from ....native.library import DOMAIN, MATMUL

# These are slots among our product's inputs.
_NORM_WEIGHTS = 4
_ADDEND = 5
# This is the slot of the sum among the outputs of a norm that adds two terms.
_SUM = 3


def fold_norms(editor: Editor) -> None:
    """Call this once the graph has our products."""
    sums = []
    for node in editor.index.nodes:
        if node.op_type == RMS_NORM and _is_foldable(editor, node, node.input[1]):
            _fold_norm(editor, node, node.input[0], node.input[1])
        elif node.op_type == f"Skip{RMS_NORM}" and not operand(node, 3):
            *terms, weights = node.input[:3]
            if _is_foldable(editor, node, weights):
                outputs = [name for name in node.output[_SUM:] if name]
                sums.append(editor.op("Add", *terms, outputs=outputs))
                _fold_norm(editor, node, sums[-1], weights)
    editor.commit()
    for total in sums:
        _fold_sum(editor, editor.index.producers[total])
    editor.commit()


def _is_foldable(editor: Editor, norm: NodeProto, weights: str) -> bool:
    values = editor.values(weights)
    if values is None or values.ndim != 1:
        return False
    if attribute(norm, "axis", -1) != -1 or attribute(norm, "epsilon") is None:
        return False
    return all(
        reader.op_type == MATMUL and slot == 0 and not attribute(reader, "gated")
        for reader, slot in editor.index.users(norm.output[:1])
    )


def _fold_norm(editor: Editor, norm: NodeProto, x: str, weights: str) -> None:
    for product in editor.index.readers(norm.output[0]):
        product.input[0] = x
        product.input[_NORM_WEIGHTS] = weights
        (epsilon,) = (each for each in product.attribute if each.name == "epsilon")
        epsilon.f = attribute(norm, "epsilon")


def _fold_sum(editor: Editor, total: NodeProto) -> None:
    """The product that gives one term adds the other."""
    for term, other in (total.input, total.input[::-1]):
        product = editor.index.producers.get(term)
        if (
            product
            and product.op_type == MATMUL
            and len(editor.index.readers(term)) == 1
        ):
            editor.op(
                MATMUL,
                *product.input[:_ADDEND],
                other,
                outputs=[total.output[0], editor.name()],
                domain=DOMAIN,
                **attributes(product),
            )
            return
