"""Real requests that run on both providers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.core.messages import OPENVINO
from mlserver_onnx_openvino.engine.spot_checks import SpotChecks, Verdict
from tests.support.graphs import chain, floats, node

SEGMENTER = chain(
    [
        node("Resize", "x none scales", "large", mode="linear"),
        node("ArgMax", "large", "y", axis=1),
    ],
    [1, 2, "h", "w"],
    "INT64",
    none=floats(),
    scales=floats(1, 1, 3, 3),
)


def test_tied_pixels_do_not_move_the_model(open_model):
    served, cpu = open_model(SEGMENTER), open_model(SEGMENTER, use_openvino=False)
    random, flipped = np.random.default_rng(0), 0
    for size in range(8, 20):
        # Halfway between such values, the two classes often have the same score.
        x = (random.integers(0, 4, (1, 2, size, size)) / 10).astype(np.float32)
        flipped += np.count_nonzero(served(x=x)["y"] != cpu(x=x)["y"])
    assert flipped, "this no longer shows that near ties are allowed for"
    assert served.placement.provider == OPENVINO


@pytest.mark.parametrize(
    ("wrong_rows", "verdict"),
    [(0, Verdict.AGREES), (1, Verdict.UNCLEAR), (9, Verdict.DISAGREES)],
)
def test_a_difference_that_is_no_near_tie_does_not_pass(
    open_model, wrong_rows, verdict
):
    cpu, plan = open_model(SEGMENTER, use_openvino=False), open_model(SEGMENTER).plan

    def run(inputs):
        return cpu(**inputs)

    def faulty(inputs):
        outputs = run(inputs)
        outputs["y"][0, 0, :wrong_rows] ^= 1
        return outputs

    checks = SpotChecks(plan, verify=True)
    inputs = {"x": np.random.default_rng(0).random((1, 2, 30, 30), np.float32)}
    key = checks.due(inputs)
    found, _ = checks.judge(key, inputs, (run(inputs), faulty(inputs)), (run, faulty))
    assert found is verdict
    assert (checks.due(inputs) is None) == (verdict is Verdict.AGREES)


def test_a_blank_picture_does_not_vouch_for_its_shape(open_model):
    pool = node("AveragePool", "x", "y", kernel_shape=[1], strides=[5], ceil_mode=1)
    cpu = open_model(chain([pool], [1, 1, "k"]), use_openvino=False)

    def run(inputs):
        return cpu(**inputs)

    def doubling(inputs):
        return {"y": run(inputs)["y"] * 2}

    blank = {"x": np.zeros((1, 1, 9), np.float32)}
    checks = SpotChecks(cpu.plan, verify=True)
    outputs = (run(blank), doubling(blank))
    assert_array_equal(outputs[0]["y"], outputs[1]["y"])
    verdict, _ = checks.judge(checks.due(blank), blank, outputs, (run, doubling))
    assert verdict is Verdict.DISAGREES
