"""NaN and infinities that arise in a graph must come out as on the CPU provider."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support.graphs import chain, floats, node

RELU = node("Relu", "h", "y")


@pytest.mark.parametrize(
    ("nodes", "awkward"),
    [
        ([node("Div", "x x", "h")], 0),
        ([node("Sqrt", "x", "h")], -4),
        ([node("Exp", "x", "e"), node("Sub", "e e", "h")], 100),
        (
            [
                node("Mul", "x x", "square"),
                node("Mul", "square square", "fourth"),
                node("Sub", "fourth fourth", "h"),
            ],
            1e10,
        ),
        ([node("Mul", "x x", "square"), node("Sub", "square square", "h")], 1e30),
    ],
    ids=["0/0", "root", "exponential", "product", "huge input"],
)
def test_relu_does_not_hide_a_nan(open_model, nodes, awkward):
    served = open_model(chain([*nodes, RELU], ["n"]))
    assert np.isfinite(served(x=floats(1, 2))["y"]).all()
    assert (served.placement.provider, served.diverted) == (OPENVINO, False)
    assert np.isnan(served(x=floats(1, awkward))["y"]).tolist() == [False, True]


def test_an_infinity_in_an_output_is_not_trusted(open_model):
    # OpenVINO's exponential overflows a little early.
    x = floats(88.5)
    served = open_model(chain([node("Exp", "x", "y")], ["n"]))
    assert_allclose(served(x=x)["y"], np.exp(x), rtol=1e-5)
    strict = open_model(chain([node("Exp", "x", "y")], ["n"]), fallback=False)
    with pytest.raises(InvalidRequest, match="NaN or infinity in output 'y'"):
        strict(x=x)


def test_a_mask_of_minus_infinity_does_not_cost_openvino(open_model):
    served = open_model(
        chain(
            [
                node("Greater", "x zero", "shown"),
                node("Where", "shown x hidden", "masked"),
                node("Softmax", "masked", "y"),
            ],
            zero=np.float32(0),
            hidden=np.float32(-np.inf),
        )
    )
    assert_array_equal(served(x=floats([2, -1, 2]))["y"], [[0.5, 0, 0.5]])
    assert (served.placement.provider, served.diverted) == (OPENVINO, False)


def test_a_layer_norm_that_is_written_out_needs_no_check(open_model):
    nodes = [
        node("ReduceMean", "x", "mean", axes=[1]),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "squares"),
        node("ReduceMean", "squares", "variance", axes=[1]),
        node("Add", "variance epsilon", "safe"),
        node("Sqrt", "safe", "deviation"),
        node("Div", "centred deviation", "h"),
        RELU,
    ]
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-5)}
    assert not open_model(chain(nodes, opset=13, **constants)).plan.guards.check_outputs
    constants["epsilon"] = np.float32(0)
    assert open_model(chain(nodes, opset=13, **constants)).plan.guards.check_outputs


@pytest.mark.parametrize("choice", ["small x capped", "large capped x"])
def test_a_nan_costs_openvino_only_where_it_is_chosen(open_model, choice):
    nodes = [
        node("Abs", "x", "size"),
        node("Less", "size one", "small"),
        node("Not", "small", "large"),
        node("Log", "x", "log"),
        node("Min", "log one", "capped"),
        node("Where", choice, "y"),
    ]
    served = open_model(chain(nodes, ["n"], one=np.float32(1)))
    assert_allclose(served(x=floats(0, -0.5, 2))["y"], [0, -0.5, np.log(2)], rtol=1e-5)
    assert (served.placement.provider, served.diverted) == (OPENVINO, False)
    assert np.isnan(served(x=floats(0, -2))["y"]).tolist() == [False, True]


def test_what_exported_attention_has_stays_on_openvino(open_model):
    nodes = [
        node("Div", "x x", "ratio"),
        node("IsNaN", "ratio", "blank"),
        node("ConstantOfShape", "scalar", "zero"),
        node("Where", "blank zero x", "y"),
    ]
    model = chain(nodes, ["n"], scalar=np.zeros(0, np.int64))
    served = open_model(model, fallback=False)
    assert not served.plan.off_openvino
    assert served(x=floats(3, 0, -2))["y"].tolist() == [3, 0, -2]
    tested = open_model(chain([nodes[0], node("IsNaN", "ratio", "y")], ["n"], "BOOL"))
    assert tested(x=floats(3, 0, -2))["y"].tolist() == [False, True, False]
    assert (tested.placement.provider, tested.diverted) == (OPENVINO, False)


def test_an_index_is_checked_behind_a_node_that_is_kept_on_the_cpu(open_model, capfd):
    """T5's position buckets have this form."""
    steps = [
        node("Div", "x three", "third"),
        node("Cast", "third", "index", to=7),
        node("Gather", "table index", "y"),
    ]
    table = floats(10, 20, 30, 40, 50, 60)
    opened = open_model(chain(steps, ["n"], three=np.float32(3), table=table))
    assert opened(x=floats(3, 15, -18))["y"].tolist() == [20, 60, 10]
    assert opened.placement.openvino_nodes and not opened.diverted
    for outside in (18, -21):
        with pytest.raises(InvalidRequest):
            opened(x=floats(3, outside, 0))
    assert "OpenVINO-EP" not in capfd.readouterr().err
