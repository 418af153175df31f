"""Operators that OpenVINO gets wrong on rare values. The graph must stay on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support.graphs import chain, floats, longs, model, node, tensor

# Something for OpenVINO to do before the node under test. It leaves the values alone.
LEAD = [node("Neg", "x", "minus"), node("Neg", "minus", "h")]
F = np.float32


def on_openvino(open_model, nodes, x, **settings):
    shape = ["n", *x.shape[1:]]
    served = open_model(chain([*LEAD, *nodes], shape, **settings), fallback=False)
    answer = served(x=x)["y"]
    assert served.placement.provider == OPENVINO
    assert served.placement.openvino_nodes >= len(LEAD)
    return answer


@pytest.mark.parametrize("opset", [13, 18])
def test_log_sum_exp_does_not_overflow(open_model, opset):
    reduce = node("ReduceLogSumExp", "scaled", "y", keepdims=0)
    nodes = [node("Mul", "h tenth", "scaled"), reduce]
    got = on_openvino(
        open_model, nodes, floats([1200, 900, 10]), opset=opset, tenth=F(0.1)
    )
    assert_allclose(got, 120, rtol=1e-6)


def test_ties_in_top_k_come_in_the_order_of_their_indices(open_model):
    nodes = [node("MatMul", "h w", "scores"), node("TopK", "scores k", "best y")]
    weights = np.random.default_rng(0).normal(size=(4, 16)).astype(F)
    got = on_openvino(
        open_model, nodes, np.zeros((1, 4), F), result="INT64", w=weights, k=longs(5)
    )
    assert_array_equal(got, [[0, 1, 2, 3, 4]])


def test_a_box_whose_overlap_equals_the_threshold_is_kept(open_model):
    got = on_openvino(
        open_model,
        [node("NonMaxSuppression", "h scores most overlap", "y")],
        floats([[0, 0, 10, 10], [0, 0, 10, 20]]),
        result="INT64",
        scores=floats([[0.9, 0.8]]),
        most=longs(2**63 - 1),
        overlap=floats(0.5),
    )
    assert_array_equal(got, [[0, 0, 0], [0, 0, 1]])


def test_the_remainder_of_a_large_float_is_exact(open_model):
    nodes = [node("Mod", "h day", "y", fmod=1)]
    got = on_openvino(open_model, nodes, floats(1700137600, 1700000000), day=F(24))
    assert_array_equal(got, [16, 8])


def test_softplus_is_accurate_far_below_zero(open_model):
    x = floats(-80, -18, -8, -3.01, -2.99, 0, 30, 200)
    got = on_openvino(open_model, [node("Softplus", "h", "y")], x)
    assert_allclose(got, np.logaddexp(0, x.astype(float)), rtol=1e-4)


@pytest.mark.parametrize(("step", "divisor"), [("Floor", 41), ("Ceil", 60)])
def test_a_whole_quotient_is_not_rounded_away(open_model, step, divisor):
    whole = np.arange(1, 200, dtype=F)
    nodes = [node("Div", "h d", "q"), node(step, "q", "y")]
    assert_array_equal(
        on_openvino(open_model, nodes, whole * divisor, d=F(divisor)), whole
    )


@pytest.mark.parametrize("opset", [11, 13])
def test_the_l1_norm_of_zeros_is_zero(open_model, opset):
    nodes = [node("ReduceL1", "h", "y", axes=[1])]
    got = on_openvino(
        open_model, nodes, floats([0, 0, 0, 0], [1, -2, 0, 0]), opset=opset
    )
    assert_array_equal(got, [[0], [3]])


def test_a_vector_of_slopes_applies_to_the_last_axis(open_model):
    nodes, x = [node("PRelu", "h slopes", "y")], -np.ones((1, 2, 2), F)
    got = on_openvino(open_model, nodes, x, slopes=floats(2, 3))
    assert_array_equal(got, [[[-2, -3], [-2, -3]]])


def test_an_old_softmax_takes_all_later_axes(open_model):
    nodes = [node("Softmax", "h", "y", axis=1)]
    assert_allclose(
        on_openvino(open_model, nodes, np.ones((1, 2, 2), F), opset=11), 0.25
    )


def test_integer_results_are_truncated(open_model):
    served = open_model(
        model(
            [
                node("ReduceMax", "x", "largest", axes=[1]),
                node("Div", "largest three", "third"),
                node("Cast", "third", "y", to=TensorProto.FLOAT),
                node("ReduceMean", "x", "mean", axes=[1]),
            ],
            [tensor("x", "INT32", ["n", 4])],
            [tensor("y", shape=None), tensor("mean", "INT32", None)],
            opset=13,
            three=np.int32(3),
        )
    )
    got = served(x=np.array([[8, 7, 0, 0]], np.int32))
    assert (got["y"], got["mean"]) == (2, 3)


def test_a_tensor_that_is_sized_by_values_may_be_empty(open_model):
    nodes = [
        node("Greater", "h zero", "positive"),
        node("NonZero", "positive", "places"),
        node("Transpose", "places", "rows"),
        node("GatherND", "h rows", "found"),
        node("CumSum", "found first", "y"),
    ]
    served = open_model(chain([*LEAD, *nodes], zero=F(0), first=np.int64(0)))
    assert_array_equal(served(x=floats([1, -1, 2]))["y"], [1, 3])
    assert served(x=floats([-1, -1, -2]))["y"].shape == (0,)
    assert (served.placement.provider, served.diverted) == (OPENVINO, False)


def test_a_cast_to_the_same_type_does_not_write_into_an_earlier_request(open_model):
    served = open_model(
        model(
            [node("Cast", "x", "y", to=TensorProto.FLOAT), node("Neg", "x", "z")],
            [tensor("x")],
            [tensor("y"), tensor("z")],
        ),
        fallback=False,
    )
    requests = [floats(number, number) for number in range(4)]
    answers = [served(x=x)["y"].tolist() for x in requests]
    assert answers == [x.tolist() for x in requests] == [[n, n] for n in range(4)]
