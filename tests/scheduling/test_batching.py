import asyncio
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlserver_onnx_openvino.core.errors import InvalidRequest, TimedOut
from mlserver_onnx_openvino.engine.runner import Runner
from mlserver_onnx_openvino.engine.tuning import Tuning
from tests.support import graphs
from tests.support.gates import held_back, until
from tests.support.graphs import model, node, tensor, unary


async def together(served, requests):
    return await asyncio.gather(*map(served.result, requests), return_exceptions=True)


async def test_each_caller_gets_its_own_rows_whatever_the_shapes(load):
    add = await load(graphs.adder(1), max_batch_size=8, threads=1)
    arrays = [np.full((1 + i % 3, 2 + i % 2), i, np.float32) for i in range(200)]
    results = await together(add, [{"x": array} for array in arrays])
    for array, result in zip(arrays, results, strict=True):
        assert_array_equal(result.outputs["y"], array + 1, strict=True)
    assert 3 < max(sum(result.batch_rows) for result in results) <= 8


async def test_a_bad_request_fails_alone_and_a_diverted_one_stays_exact(load):
    divide = await load(
        model(
            [node("Div", "a b", "y")],
            [tensor("a", "INT64"), tensor("b", "INT64")],
            [tensor("y", "INT64")],
        ),
        max_batch_size=16,
        threads=1,
    )
    pairs = [(10, 2), (7, 0), (2**40 + 2, 2), (9, 3)] * 20
    requests = [{"a": np.array([a]), "b": np.array([b])} for a, b in pairs]
    for (a, b), result in zip(pairs, await together(divide, requests), strict=True):
        if b:
            assert result.outputs["y"] == [a // b]
        else:
            assert isinstance(result, InvalidRequest)


@pytest.mark.parametrize(
    ("onnx_model", "reason", "answer"),
    [
        (
            unary("Softmax", shape=["n", 2], axis=0),
            "rows depend on each other",
            [[1, 1]],
        ),
        (unary("Transpose", shape=["n", 2]), "one row for each row", [[3], [3]]),
        (unary("Neg", shape=[1, 2]), "no free first dimension", [[-3, -3]]),
    ],
)
async def test_unsafe_models_are_served_unbatched(
    load, caplog, onnx_model, reason, answer
):
    served = await load(onnx_model, max_batch_size=8, threads=1)
    assert "served unbatched" in caplog.text
    assert reason in caplog.text
    for result in await together(served, [{"x": np.full((1, 2), 3, np.float32)}] * 50):
        assert_allclose(result.outputs["y"], answer)


async def test_a_request_whose_time_is_up_is_not_run(load, monkeypatch):
    served = await load(graphs.heavy(512, layers=2), threads=1, isolation="none")
    big = {"x": np.ones((512, 512), np.float32)}
    with held_back(monkeypatch, Runner, "run") as entered:
        ahead = asyncio.create_task(served.result(big))
        await until(entered.is_set)
        with pytest.raises(TimedOut):
            await served.result(big, deadline=time.monotonic() + 0.001)
    assert_array_equal((await ahead).outputs["y"], 1)


@pytest.mark.parametrize(
    ("threads", "megabytes", "one_instance", "instances"),
    [
        (1, 1, False, 1),
        (2, 90, False, 2),
        (64, 90, False, 8),
        (64, 500, False, 2),
        (8, 1, True, 1),
    ],
)
def test_instances_follow_threads_and_weights(
    threads, megabytes, one_instance, instances
):
    assert (
        Tuning(threads=threads, chosen_instances=one_instance or None).instances(
            megabytes * 10**6
        )
        == instances
    )


@pytest.mark.parametrize("max_batch_size", [0, 8])
async def test_a_graph_without_inputs_is_answered(load_here, max_batch_size):
    constant = graphs.node("Identity", "c", "y")
    graph = graphs.model(
        [constant], [], [graphs.tensor("y", shape=[2])], c=np.ones(2, "f")
    )
    model = await load_here(graph, max_batch_size=max_batch_size)
    assert (await model())["y"].tolist() == [1, 1]
