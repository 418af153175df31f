import numpy as np
import pytest

from mlserver_onnx_openvino.cli.measure.samples import SampleRequest
from mlserver_onnx_openvino.cli.optimize.agreement import Agreement, judge
from mlserver_onnx_openvino.config.model_info import ModelInfo, ModelKind, TaskInfo
from mlserver_onnx_openvino.core.errors import InvalidRequest
from tests.support.backends import PLACEMENT, SIGNATURE
from tests.support.graphs import floats, longs
from tests.support.hub import texts

ERROR = "1 - relative error"


def classes(*labels):
    return {"label": texts(*labels)[None], "score": np.ones((1, len(labels)))}


@pytest.mark.parametrize(
    ("task", "wanted", "got", "measure", "score"),
    [
        ("text_classification", classes(*"abc"), classes(*"acb"), "same label", 1),
        ("image_classification", classes(*"ab"), classes(*"ba"), "same label", 0),
        (
            "text_classification",
            classes("a"),
            classes("a") | {"score": floats([0.9])},
            ERROR,
            0.9,
        ),
        (
            "text_embedding",
            {"embedding": floats([3, 4])},
            {"embedding": floats([8, 6])},
            "cosine",
            0.96,
        ),
        (
            "rerank",
            {"score": floats(1, 2, 3)},
            {"score": floats(10, 30, 20)},
            "same rank order",
            2 / 3,
        ),
        (
            "text_to_text",
            {"text_output": texts("a", "b")},
            {"text_output": texts("a", "bb")},
            "same tokens",
            0.5,
        ),
        (None, {"y": floats(3, 4, np.nan)}, {"y": floats(3, 4.5, np.nan)}, ERROR, 0.9),
        (None, {"y": floats(3, 4)}, {"y": floats(3, np.nan)}, ERROR, 0),
        (
            None,
            {"y": floats(1), "n": longs(1, 2)},
            {"y": floats(1), "n": longs(1, 3)},
            ERROR,
            0.5,
        ),
        (None, {"y": floats(1, 1)}, {"y": floats(1)}, ERROR, 0),
        (None, {"y": floats(1)}, InvalidRequest("refused"), ERROR, 0),
    ],
)
def test_each_task_is_judged_by_its_decisions(task, wanted, got, measure, score):
    info = ModelInfo(
        ModelKind.GRAPH,
        SIGNATURE,
        SIGNATURE,
        PLACEMENT,
        1,
        task=task and TaskInfo(task),
    )
    found = judge(info, [SampleRequest({})] * 2, [wanted] * 2, [wanted, got])
    mean, worst = pytest.approx((1 + score) / 2), pytest.approx(score)
    assert (found.measure, found.mean, found.worst) == (measure, mean, worst)


def test_a_graph_with_labels_is_judged_by_its_best_class():
    labels = {"y": ("cat", "dog")}
    info = ModelInfo(ModelKind.GRAPH, SIGNATURE, SIGNATURE, PLACEMENT, 1, labels=labels)
    wanted, got = {"y": floats([1, 2], [2, 1])}, {"y": floats([0, 9], [1, 1.1])}
    assert judge(info, [SampleRequest({})], [wanted], [got]) == Agreement(
        "same label", 0.5, 0.5, 1
    )


@pytest.mark.parametrize(
    ("odd_one", "agrees"),
    [
        ({"y": floats(0.98), "label": longs(1)}, True),
        ({"y": floats(1), "label": longs(0)}, True),
        ({"y": floats(0.002), "label": longs(1)}, False),
        (InvalidRequest("refused"), False),
    ],
)
def test_a_good_mean_does_not_excuse_a_sample_that_is_far_off(odd_one, agrees):
    info = ModelInfo(ModelKind.GRAPH, SIGNATURE, SIGNATURE, PLACEMENT, 1)
    wanted = [{"y": floats(1), "label": longs(1)}] * 200
    found = judge(info, [SampleRequest({})] * 200, wanted, [*wanted[1:], odd_one])
    assert (found.mean >= 0.995, found.reaches(0.99)) == (True, agrees)
