"""Keeps the FP32 weights of a decoding step in FP16, where that changes no value.

Whisper was published in FP16, and its exports only widen those values.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto

from ....core.tensors import Array
from ....graph import storage
from ....graph.editor import Editor
from ....graph.protos import attribute, bodies
from ....native.library import DOMAIN, HALF_MATMUL
from ....native.packing import pack_halves


def halve_weights(path: Path) -> bool:
    """Rewrites a prepared graph's file. Returns whether it now has our operator."""
    model = onnx.load(path, load_external_data=False)
    editor = Editor(model, path.parent)
    if any(map(bodies, editor.index.nodes)):
        return False
    for node in editor.index.nodes:
        matrix = _matrix_of(editor, node)
        packed = None if matrix is None else pack_halves(matrix)
        if matrix is not None and packed is not None:
            editor.op(
                HALF_MATMUL,
                node.input[0],
                editor.weight(packed),
                outputs=[node.output[0], editor.name()],
                domain=DOMAIN,
                columns=matrix.shape[1],
            )
    if not editor.nodes:
        return False
    editor.commit()
    storage.save(model, path)
    return True


def _matrix_of(editor: Editor, node: NodeProto) -> Array | None:
    """Returns a product's constant FP32 matrix. A tied head reads a transposed one."""
    if node.op_type != "MatMul":
        return None
    source = editor.index.producers.get(node.input[1])
    is_transposed = (
        source is not None
        and source.op_type == "Transpose"
        and attribute(source, "perm") in (None, [1, 0])
    )
    matrix = editor.values(
        source.input[0] if source and is_transposed else node.input[1]
    )
    if matrix is None or matrix.ndim != 2 or matrix.dtype != np.float32:
        return None
    return matrix.T if is_transposed else matrix
