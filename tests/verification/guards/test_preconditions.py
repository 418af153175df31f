"""Requests on which the bare CPU provider crashes, or returns stale data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.core.messages import OPENVINO
from mlserver_onnx_openvino.verification.guards import preconditions, repairs
from tests.support.graphs import chain, floats, graph, longs, model, node, tensor

either_provider = pytest.mark.parametrize("use_openvino", [True, False])


def ones(*shape):
    return np.ones(shape, np.float32)


def padding(mode, before, after, opset=18):
    pads = [0, before, 0, after]
    if opset < 11:
        return chain([node("Pad", "x", "y", mode=mode, pads=pads)], opset=opset)
    return chain([node("Pad", "x p", "y", mode=mode)], opset=opset, p=longs(*pads))


def reversing():
    return model(
        [node("ReverseSequence", "x lengths", "y", batch_axis=0, time_axis=1)],
        [tensor("x", shape=["n", "k"]), tensor("lengths", "INT64")],
        [tensor("y", shape=None)],
    )


@either_provider
@pytest.mark.parametrize(
    ("mode", "opset"), [("reflect", 18), ("reflect", 10), ("wrap", 19)]
)
def test_a_pad_past_the_data_is_refused(open_model, use_openvino, mode, opset):
    pad = open_model(padding(mode, 200, 200, opset), use_openvino=use_openvino)
    first = np.arange(31337, 31737, dtype=np.float32)[None]
    assert_array_equal(pad(x=first)["y"], np.pad(first, [(0, 0), (200, 200)], mode))
    with pytest.raises(InvalidRequest, match=f"pad in mode '{mode}' is longer.*'y'"):
        pad(x=ones(1, 50))


@either_provider
def test_a_sequence_of_length_zero_is_left_as_it_is(open_model, use_openvino):
    reverse = open_model(reversing(), use_openvino=use_openvino)
    reverse(x=floats([777, 888], [5, 6]), lengths=longs(1, 1))
    got = reverse(x=floats([1, 2], [3, 4]), lengths=longs(0, 2))
    assert_array_equal(got["y"], [[1, 2], [4, 3]])
    assert reverse.plan.cpu_fault is None
    assert (reverse.placement.provider == OPENVINO) == use_openvino


@either_provider
def test_a_cast_to_an_integer_is_not_skipped(open_model, use_openvino):
    nodes = [
        node("Neg", "x", "h"),
        node("Cast", "h", "whole", to=TensorProto.INT32),
        node("Cast", "whole", "y", to=TensorProto.BOOL),
    ]
    served = open_model(chain(nodes, ["n"], "BOOL"), use_openvino=use_openvino)
    assert served(x=floats(0.5, 2))["y"].tolist() == [False, True]


def test_a_product_that_is_fused_with_a_transpose_sums_over_something(open_model):
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("MatMul", "x t", "y")]
    with pytest.raises(InvalidRequest, match="summed over is empty at MatMul"):
        open_model(chain(nodes, ["n", 2, "k"]))(x=ones(2, 2, 0))


def test_a_node_that_can_never_run_is_named_at_load(open_model):
    pad = node("Pad", "x p", "y", mode="reflect")
    with pytest.raises(LoadError, match="longer than the data allows at Pad node 'y'"):
        open_model(chain([pad], [3], p=longs(9, 9)))


def two(op, first, second, kind="FP32", **attributes):
    return model(
        [node(op, "a b", "y", **attributes)],
        [tensor("a", shape=first), tensor("b", kind, second)],
        [tensor("y", shape=None)],
    )


CASES = {
    "Concat": (
        two("Concat", ["n", "k"], ["m", "j"], axis=1),
        {"a": ones(2, 2), "b": ones(2, 0)},
        {"a": ones(2, 2), "b": ones(0, 3)},
    ),
    "MatMul": (
        two("MatMul", ["n"], ["m"]),
        {"a": ones(4), "b": ones(4)},
        {"a": ones(4), "b": ones(1)},
    ),
    "GatherND": (
        two("GatherND", ["n", 2], ["m", 1], "INT64", batch_dims=1),
        {"a": ones(2, 2), "b": longs([0], [1])},
        {"a": ones(3, 2), "b": longs([0], [1])},
    ),
    "TopK": (
        chain([node("TopK", "x k", "y i")], k=longs(1)),
        {"x": ones(2, 4)},
        {"x": ones(0, 4)},
    ),
    "ConvTranspose": (
        chain(
            [node("ConvTranspose", "x w", "y", strides=[2], output_shape=[8])],
            [1, 1, "k"],
            w=ones(1, 1, 2),
        ),
        {"x": ones(1, 1, 4)},
        {"x": ones(1, 1, 2)},
    ),
    "LSTM": (
        chain(
            [node("LSTM", "x w r", "y", hidden_size=2)],
            ["t", "n", "k"],
            w=ones(1, 8, 7),
            r=ones(1, 8, 2),
        ),
        {"x": ones(2, 1, 7)},
        {"x": ones(2, 1, 9)},
    ),
    "RoiAlign": (
        model(
            [node("RoiAlign", "x boxes images", "y")],
            [tensor("x", shape=["n", 1, 4, 4]), tensor("images", "INT64", [1])],
            [tensor("y", shape=None)],
            boxes=floats([0, 0, 2, 2]),
        ),
        {"x": ones(2, 1, 4, 4), "images": longs(1)},
        {"x": ones(2, 1, 4, 4), "images": longs(2)},
    ),
    "LpNormalization": (
        chain(
            [
                node("Greater", "x zero", "keep"),
                node("Compress", "x keep", "kept"),
                node("LpNormalization", "kept", "y"),
            ],
            ["n"],
            zero=np.float32(0),
        ),
        {"x": floats(3, -1, 4)},
        {"x": floats(-3, -1, -4)},
    ),
}


@either_provider
@pytest.mark.parametrize("operator", CASES)
def test_a_broken_precondition_names_its_node(open_model, use_openvino, operator):
    onnx_model, valid, invalid = CASES[operator]
    served = open_model(onnx_model, use_openvino=use_openvino)
    before = served(**valid)["y"]
    with pytest.raises(InvalidRequest, match=f"at {operator} node"):
        served(**invalid)
    assert_allclose(served(**valid)["y"], before)


def test_a_trap_works_inside_a_branch(open_model):
    branches = {
        "then_branch": graph(
            [node("Pad", "x p", "z", mode="reflect")], [], [tensor("z", shape=None)]
        ),
        "else_branch": graph([node("Neg", "x", "z")], [], [tensor("z", shape=None)]),
    }
    served = open_model(
        model(
            [node("If", "c", "y", **branches)],
            [tensor("x"), tensor("c", "BOOL", [])],
            [tensor("y", shape=None)],
            p=longs(9, 9),
        )
    )
    assert_array_equal(served(x=ones(2), c=np.array(False))["y"], [-1, -1])
    with pytest.raises(InvalidRequest, match="longer than the data"):
        served(x=ones(2), c=np.array(True))


@either_provider
def test_a_division_after_an_operator_of_another_domain_is_guarded(
    open_model, use_openvino
):
    hashed = helper.make_node("MurmurHash3", ["x"], ["h"], domain="com.microsoft")
    hashed.attribute.append(helper.make_attribute("positive", 0))
    onnx_model = model(
        [hashed, node("Sub", "h h", "zero"), node("Div", "h zero", "y")],
        [tensor("x", "INT32")],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
    )
    onnx_model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(InvalidRequest, match="integer division by zero"):
        open_model(onnx_model, use_openvino=use_openvino)(x=np.ones(1, np.int32))


class TestAFaultThatHasNoGuardYet:
    @pytest.fixture(autouse=True)
    def _forget_the_guards(self, monkeypatch):
        monkeypatch.setattr(repairs, "repair", lambda _: False)
        monkeypatch.delitem(preconditions.PRECONDITIONS, "Pad")

    def test_the_model_stays_on_openvino_and_the_cpu_provider_answers_nobody(
        self, open_model
    ):
        reverse = open_model(reversing())
        assert reverse.placement.provider == OPENVINO
        got = reverse(x=floats([1, 2], [3, 4]), lengths=longs(2, 1))
        assert_array_equal(got["y"], [[2, 1], [3, 4]])
        with pytest.raises(InvalidRequest, match="two answers to one request"):
            reverse(x=floats([1, np.nan]), lengths=longs(0))

    def test_a_model_that_needs_the_cpu_provider_is_not_loaded(self, open_model):
        with pytest.raises(LoadError, match="two answers to one request"):
            open_model(padding("reflect", 200, 200), use_openvino=False)
