import numpy as np
import onnx
import pytest

from mlserver_onnx_openvino.conversion import converter
from mlserver_onnx_openvino.conversion.request import GRAPHS, Change, ConvertRequest
from mlserver_onnx_openvino.core.child import call_in_child
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import OPENVINO
from tests.support import graphs
from tests.support.graphs import chain, node

_random = np.random.default_rng(0)
PICTURES = [{"x": x} for x in _random.random((8, 1, 3, 8, 8), np.float32)]
RESIDUAL = chain(
    [
        node("Add", "half half", "whole"),
        node("Conv", "x whole", "a", name="first"),
        node("Relu", "a", "b"),
        node("Conv", "b second", "c", name="second"),
        node("Add", "b c", "d", name="sum"),
        node("Conv", "d third", "y", name="third"),
    ],
    ["n", 3, "h", "w"],
    opset=12,
    half=_random.random((8, 3, 1, 1), np.float32),
    second=_random.random((8, 8, 1, 1), np.float32),
    third=_random.random((8, 8, 1, 1), np.float32),
)


@pytest.fixture
def converted(tmp_path):
    def run(change, source=RESIDUAL, **options):
        request = ConvertRequest(change, [graphs.save(tmp_path, source)], **options)
        (tmp_path / "form" / GRAPHS).mkdir(parents=True)
        call_in_child(f"{converter.__name__}:convert", request, tmp_path / "form", "it")
        return tmp_path / "form" / GRAPHS / "model.onnx"

    return run


def test_a_spared_layer_gets_floats_while_the_others_get_int8(converted, open_model):
    path = converted(Change.STATIC_INT8, calibration=PICTURES, spared=["third"])
    nodes = onnx.load(path).graph.node
    makers = {name: each.op_type for each in nodes for name in each.output}
    sources = {each.name: [makers.get(name) for name in each.input] for each in nodes}
    assert sources["second"] == ["DequantizeLinear"] * 2
    assert sources["third"] == ["Add", None]
    quantised, exact = open_model(path), open_model(RESIDUAL)(**PICTURES[0])["y"]
    assert quantised.placement.provider == OPENVINO
    assert 0 < np.abs(quantised(**PICTURES[0])["y"] - exact).max() < 0.05 * exact.max()


def test_fusing_folds_what_is_constant(converted):
    assert len(onnx.load(converted(Change.FUSED)).graph.node) == 5


def test_dynamic_int8_has_a_scale_for_each_column(converted, open_model):
    weight = _random.random((8, 2), np.float32) * np.float32([1, 1e-4])
    product = chain([node("MatMul", "x w", "y")], ["n", 8], w=weight)
    path, x = converted(Change.DYNAMIC_INT8, product), PICTURES[0]["x"][0, 0]
    assert "MatMulInteger" in {each.op_type for each in onnx.load(path).graph.node}
    np.testing.assert_allclose(open_model(path)(x=x)["y"], x @ weight, rtol=0.02)


def test_a_fused_transformer_declares_its_new_operators(converted):
    gelu = graphs.model(
        [
            node("Gather", "table input_ids", "x"),
            node("Div", "x root", "scaled"),
            node("Erf", "scaled", "erf"),
            node("Add", "erf one", "shifted"),
            node("Mul", "x shifted", "gated"),
            node("Mul", "gated half", "y"),
        ],
        [graphs.tensor("input_ids", "INT64", ["n", "t"])],
        [graphs.tensor("y", shape=["n", "t", 4])],
        table=np.ones((4, 4), np.float32),
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )
    fused = onnx.load(converted(Change.FUSED, gelu))
    assert [each.op_type for each in fused.graph.node] == ["Gather", "Gelu"]
    onnx.checker.check_model(fused)


def test_convolutions_are_not_quantised_dynamically(converted):
    with pytest.raises(LoadError, match="matrix products"):
        converted(Change.DYNAMIC_INT8)
