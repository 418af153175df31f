import numpy as np
import pytest

from mlserver_onnx_openvino.graph.index import Graph
from mlserver_onnx_openvino.verification.guards.sizes import time_follows_shapes
from tests.support import graphs
from tests.support.graphs import model, node, tensor, unary

X, Y = tensor("x"), tensor("y", shape=None)
BRANCH = graphs.graph([node("Neg", "x", "z")], [], [tensor("z")])


@pytest.mark.parametrize(
    ("onnx_model", "expected"),
    [
        (graphs.adder(1), True),
        (model([node("Shape", "x", "s"), node("Expand", "x s", "y")], [X], [Y]), True),
        (unary("NonZero"), False),
        (unary("Identity", "BYTES"), False),
        (
            model(
                [
                    node("ReduceMax", "x", "largest"),
                    node("Cast", "largest", "size", to=7),
                    node("Expand", "one size", "y"),
                ],
                [X],
                [Y],
                one=np.float32(1),
            ),
            False,
        ),
        (
            model(
                [node("If", "c", "y", then_branch=BRANCH, else_branch=BRANCH)],
                [X, tensor("c", "BOOL", [])],
                [Y],
            ),
            False,
        ),
    ],
    ids=["add", "size from a shape", "nonzero", "text", "size from a value", "branch"],
)
def test_only_a_graph_whose_work_no_value_can_change_is_steady(
    onnx_model, expected, tmp_path
):
    assert time_follows_shapes(Graph(onnx_model, tmp_path, {})) == expected
