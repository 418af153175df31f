import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from tests.support import graphs
from tests.support.graphs import model, node, tensor, unary

MISCOMPUTED = unary(
    "MaxPool", shape=[1, 1, 2, 2], kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1
)


async def test_a_disagreement_gives_one_warning_and_a_reason(load, caplog):
    placement = (await load(MISCOMPUTED)).placement
    assert (placement.provider, placement.openvino_nodes) == (CPU, 0)
    (warning,) = [r.message for r in caplog.records if r.levelname == "WARNING"]
    assert "disagrees" in placement.fallback_reason
    assert placement.fallback_reason in warning


async def test_without_fallback_a_disagreement_is_a_load_error(load):
    with pytest.raises(LoadError, match=r"disagrees.*fallback: false"):
        await load(MISCOMPUTED, fallback=False)


async def test_the_comparison_can_be_switched_off(load):
    assert (await load(MISCOMPUTED, verify=False)).placement.provider == OPENVINO


async def test_without_fallback_every_node_must_be_on_openvino(load):
    mixed = model(
        [node("Neg", "x", "negated"), node("Det", "negated", "y")],
        [tensor("x", shape=[2, 2])],
        [tensor("y", shape=[])],
    )
    placement = (await load(mixed)).placement
    assert (placement.openvino_nodes, placement.total_nodes) == (1, 2)
    with pytest.raises(LoadError, match="does not support Det"):
        await load(mixed, fallback=False)


async def test_a_constant_output_serves(load):
    constant = await load(
        model(
            [node("Constant", "", "y", value_floats=[1.5]), node("Neg", "x", "z")],
            [tensor("x")],
            [tensor("y", shape=[1]), tensor("z")],
        )
    )
    assert await constant(x=np.ones(1, np.float32)) == {"y": [1.5], "z": [-1]}


async def test_random_operators_raise_no_false_alarm(load):
    noisy = await load(
        model(
            [node("RandomUniformLike", "x", "noise"), node("Add", "x noise", "y")],
            [tensor("x", shape=[64])],
            [tensor("y", shape=[64])],
        )
    )
    first, second = [(await noisy(x=np.zeros(64, np.float32)))["y"] for _ in range(2)]
    assert (first != second).any()
    assert "differs" not in (noisy.placement.fallback_reason or "")


async def test_a_quantised_network_warns_once_and_stays_on_openvino(
    load, tmp_path, caplog
):
    from onnxruntime.quantization import quantize_dynamic

    random = np.random.default_rng(0)
    weights = {n: random.normal(0, 0.2, (64, 64)).astype(np.float32) for n in "uvw"}
    steps = ["x u", "h0 v", "h1 w"]
    network = model(
        [node("MatMul", operands, f"h{i}") for i, operands in enumerate(steps)],
        [tensor("x", shape=["n", 64])],
        [tensor("h2", shape=["n", 64])],
        **weights,
    )
    (tmp_path / "q").mkdir()
    quantize_dynamic(graphs.save(tmp_path, network), tmp_path / "q/model.onnx")
    quantised = await load(None, tmp_path / "q", max_batch_size=8)
    assert quantised.placement.provider == OPENVINO
    assert caplog.text.count("it is quantised") == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(5, random_state=0),
        MLPClassifier(8, random_state=0),
        KNeighborsClassifier(),
        SVC(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
async def test_default_scikit_learn_exports_serve(load, estimator):
    iris = load_iris()
    x = iris.data.astype(np.float32)
    estimator.fit(x, iris.target_names[iris.target])
    served = await load(to_onnx(estimator, x[:1]))
    labels, scores = (await served(X=x[::25])).values()
    assert_array_equal(labels, [name.encode() for name in estimator.predict(x[::25])])
    if hasattr(estimator, "predict_proba"):
        assert_allclose(scores, estimator.predict_proba(x[::25]), atol=1e-4)
        labels = served.backend.info.labels_for(raw=False)
        assert labels == {"output_probability": tuple(iris.target_names)}
