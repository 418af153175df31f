"""The attention of an encoder of features, in the form for each provider."""

import numpy as np
import onnx
import pytest

from mlserver_onnx_openvino.engine.sessions import SessionConfig, open_cpu
from mlserver_onnx_openvino.generation.export.fusion.encoder import (
    fuse_for_cpu,
    simplify_attention,
)
from mlserver_onnx_openvino.generation.layout import FeatureInput
from mlserver_onnx_openvino.graph.normalise import normalise
from tests.support import graphs
from tests.support.generators import Writer, weights
from tests.support.graphs import tensor

FRAMES, WIDTH, HEAD = 10, 12, 4
FEATURES = FeatureInput("x", (FRAMES, WIDTH))


def encoder(is_masked=False, axis=-1, scales_values=False):
    """This has the nodes that Optimum writes for Whisper's."""
    w = Writer()
    op = w.op
    shape = op(
        "Concat", op("Slice", op("Shape", "x"), [0], [1]), [-1, 3], [HEAD], axis=0
    )

    def heads(name, order, factor=None):
        x = op("MatMul", "x", weights(name, WIDTH, WIDTH))
        x = op("Mul", x, factor) if factor else x
        return op("Transpose", op("Reshape", x, shape), perm=order)

    queries = op("Mul", heads("q", [0, 2, 1, 3], 0.5), 0.7)
    scores = op("MatMul", queries, op("Mul", heads("k", [0, 2, 3, 1]), 0.9))
    if is_masked:
        scores = op("Add", scores, np.triu(np.full((FRAMES, FRAMES), -99, "f"), 1))
    values = heads("v", [0, 2, 1, 3], 2.0 if scales_values else None)
    mixed = op("MatMul", op("Softmax", scores, axis=axis), values)
    op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1], name="y")
    return w.model([tensor("x", shape=["n", "frames", WIDTH])], ["y"])


@pytest.mark.parametrize(
    "form", [{}, {"is_masked": True}, {"axis": 2}, {"scales_values": True}]
)
def test_only_plain_attention_is_fused_and_each_form_keeps_the_result(tmp_path, form):
    x = np.random.default_rng(0).normal(size=(1, FRAMES, WIDTH)).astype(np.float32)

    def result(path):
        return open_cpu(path, SessionConfig(), 1).run({"x": x})["y"]

    model = encoder(**form)
    expected = result(graphs.save(tmp_path, model))
    normalise(model)
    simplify_attention(model, tmp_path, FEATURES)
    path = graphs.save(tmp_path, model)
    assert np.allclose(result(path), expected, atol=1e-5)
    fuse_for_cpu(path, WIDTH)
    assert np.allclose(result(path), expected, atol=1e-5)
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert ("MultiHeadAttention" in operators) == (not form)
    assert ("Softmax" in operators) == bool(form)
