"""The product with FP16 weights, and the edit that puts it into a graph."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mlserver_onnx_openvino.engine.sessions import SessionConfig, open_cpu
from mlserver_onnx_openvino.generation.export.native_operators.halves import (
    halve_weights,
)
from mlserver_onnx_openvino.graph.normalise import normalise
from mlserver_onnx_openvino.native.library import HALF_MATMUL, instruction_set_for
from mlserver_onnx_openvino.native.packing import pack_halves
from tests.support import graphs
from tests.support.generators import Writer


def halves(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("e").astype("f")


@pytest.mark.parametrize("rows", [0, 1, 3, 4, 13])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (70, 32), (384, 101)])
def test_it_is_the_product_and_each_row_stands_alone(
    run_operator, rows, depth, columns
):
    matrix = halves(depth, columns)
    x = np.random.default_rng(0).normal(size=(rows, 1, depth)).astype("f")

    def multiply(x, threads=2):
        inputs = {"x": x, "weights": pack_halves(matrix)}
        return run_operator(HALF_MATMUL, inputs, threads, columns=columns)

    result = multiply(x)
    np.testing.assert_allclose(result, x.astype(float) @ matrix, atol=1e-4)
    assert np.array_equal(multiply(x[-1:], threads=1), result[-1:])


@pytest.mark.parametrize(("depth", "columns"), [(9, 40), (8, 65), (0, 40)])
def test_shapes_that_do_not_fit_are_refused(run_operator, depth, columns):
    inputs = {"x": np.ones((2, depth), "f"), "weights": pack_halves(halves(8, 40))}
    with pytest.raises(InvalidArgument, match=r"expected|fits"):
        run_operator(HALF_MATMUL, inputs, columns=columns)


@pytest.mark.parametrize("value", [0.1, 1e6, 1e-9, np.nan])
def test_a_weight_that_would_change_is_not_packed(value):
    matrix = halves(4, 70)
    matrix[3, 69] = value
    assert pack_halves(matrix) is None


def test_only_the_exact_matrices_of_a_graph_are_halved(tmp_path):
    w = Writer()
    hidden = w.op("MatMul", w.op("MatMul", "x", halves(8, 40)), halves(40, 8) / 3)
    w.op("MatMul", hidden, w.op("Transpose", halves(50, 8)), name="y")
    model = w.model([graphs.tensor("x", shape=["n", 1, 8])], ["y"])
    normalise(model)
    path = graphs.save(tmp_path, model)
    config = SessionConfig(native_operators=instruction_set_for(True))
    inputs = {"x": halves(2, 1, 8)}
    expected = open_cpu(path, config, 1).run(inputs)["y"]
    assert halve_weights(path)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert operators == [HALF_MATMUL, "MatMul", HALF_MATMUL]
    actual = open_cpu(path, config, 1).run(inputs)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
