import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support.graphs import chain, floats, longs, node


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_picture_smaller_than_the_window_is_refused(open_model):
    nodes = [node("Conv", "x w", "h", strides=[2, 2]), node("Relu", "h", "y")]
    served = open_model(chain(nodes, ["n", 1, "h", "w"], w=ones(1, 1, 3, 3)))
    assert served.plan.guards.least_shapes == {"x": (1, 1, 3, 3)}
    assert_array_equal(served(x=ones(1, 1, 3, 4))["y"], [[[[9]]]])
    for shape in [(1, 2), (9, 1)]:
        with pytest.raises(InvalidRequest, match="cannot run on these inputs"):
            served(x=ones(1, 1, *shape))
    assert served.placement.provider == OPENVINO


def test_a_request_that_empties_a_tensor_goes_to_the_cpu_provider(open_model):
    nodes = [
        node("Neg", "x", "minus"),
        node("Slice", "minus one end one", "rest"),
        node("Abs", "rest", "sizes"),
        node("ReduceSum", "sizes one", "y"),
    ]
    served = open_model(chain(nodes, one=longs(1), end=longs(2**63 - 1)))
    assert (served(x=floats([5, 2]))["y"], served.diverted) == (2, False)
    assert (served(x=floats([5]))["y"], served.diverted) == (0, True)


def test_a_width_that_the_weights_do_not_have_is_refused(open_model):
    nodes = [node("Neg", "x", "h"), node("LayerNormalization", "h scale", "y")]
    served = open_model(chain(nodes, scale=ones(7)))
    assert_allclose(served(x=ones(1, 7))["y"], 0, atol=1e-3)
    for width in (2, 33):
        with pytest.raises(InvalidRequest, match="cannot run on these inputs"):
            served(x=ones(1, width))
