import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.transformers.float16 import convert_float_to_float16
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.verification.reference import Reference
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


def test_the_search_for_shapes_stays_small_if_every_probe_is_refused(
    open_model, monkeypatch
):
    """As BART's classifier, it takes the vector of an end token that no probe has."""
    nodes = [
        node("Gather", "table input_ids", "vectors"),
        node("Equal", "input_ids end", "is_end"),
        node("NonZero", "is_end", "places"),
        node("Gather", "places last", "place", axis=1),
        node("GatherND", "vectors place", "y"),
    ]
    constants = {
        "table": np.ones((10**6, 1), "f"),
        "end": np.int64(2),
        "last": np.int64(-1),
    }
    ids = tensor("input_ids", "INT64", ["n", "t"])
    sizes, original = [], Reference.__call__

    def run(reference, inputs, *fill):
        sizes.append(inputs["input_ids"].size)
        return original(reference, inputs, *fill)

    monkeypatch.setattr(Reference, "__call__", run)
    served = open_model(model(nodes, [ids], [tensor("y", shape=[1])], **constants))
    assert served(input_ids=np.array([[5, 2]]))["y"] == 1
    assert 256 <= max(sizes) <= 4096


def test_a_graph_that_the_optimiser_breaks_is_opened_at_a_lower_level(open_model):
    """Two layer norms in FP16 come to share a constant, which its fusion then loses."""
    steps = """ReduceMean x mean, Sub x mean centred, Pow centred two square,
        ReduceMean square variance, Add variance tiny safe, Sqrt safe deviation,
        Div centred deviation unit, Mul unit gain scaled, Add scaled bias norm,
        MatMul norm eye same, Add same norm y"""
    values = {"two": 2, "tiny": 1e-4, "eye": np.eye(2)}
    nodes, constants = [node("Add", "x x", "x0")], {}
    for n in range(2):
        values |= {"gain": [1 + n, 2 + n], "bias": [n, 1 + n]}
        constants |= {f"{key}{n}": np.float32(value) for key, value in values.items()}
        for op, *names in map(str.split, steps.split(",")):
            *inputs, result = (
                f"x{n + 1}" if name == "y" else f"{name}{n}" for name in names
            )
            axes = {"axes": [-1]} if op == "ReduceMean" else {}
            nodes.append(node(op, " ".join(inputs), result, name=result, **axes))
    nodes.append(node("Identity", "x2", "y"))
    single = graphs.chain(nodes, ["n", "t", 2], opset=11, **constants)
    served = open_model(convert_float_to_float16(single, keep_io_types=True))
    assert np.allclose(
        served(x=np.array([[[0, 2]]], "f"))["y"], [[[-2, 10]]], atol=0.01
    )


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
