"""Faults of the providers that must never reach a caller."""

import asyncio

import numpy as np
import onnxruntime
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from mlserver_onnx_openvino.core.errors import InvalidRequest
from mlserver_onnx_openvino.core.messages import CPU, OPENVINO
from mlserver_onnx_openvino.engine.sessions import (
    RunFailure,
    SessionConfig,
    open_openvino,
)
from tests.support.graphs import (
    binary,
    floats,
    graph,
    longs,
    model,
    node,
    tensor,
    unary,
)

TIMESTAMP = 1_700_000_000_123
TABLE = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture(
    params=[{"threads": 1}, {"threads": 2, "optimize_for": "latency"}],
    ids=["one thread", "two threads"],
)
def load(load, request):
    return lambda model, **extra: load(model, **request.param, **extra)


async def test_a_failed_run_neither_repeats_the_last_output_nor_harms_the_next(load):
    add = await load(binary("Add"))
    assert add.placement.provider == OPENVINO

    async def caller(value):
        for _ in range(10):
            result = await add.result({"a": floats(value, 0, 0), "b": floats(1, 2, 3)})
            assert_array_equal(result.outputs["y"], [value + 1, 2, 3])
            assert not result.diverted
            with pytest.raises(InvalidRequest, match="cannot run on these inputs"):
                await add(a=floats(1, 2, 3), b=floats(1, 2))

    await asyncio.gather(*map(caller, range(6)))


async def test_unused_inputs_do_not_shift_the_others(load):
    negate = await load(
        model(
            [
                node("Shape", "measured", "size"),
                node("Expand", "x size", "wide"),
                node("Neg", "wide", "y"),
            ],
            [tensor("unused"), tensor("measured", shape=[2]), tensor("x")],
            [tensor("y")],
        )
    )
    outputs = await negate(unused=floats(7, 7), measured=floats(8, 8), x=floats(1, 2))
    assert_array_equal(outputs["y"], [-1, -2])
    assert negate.placement.provider == OPENVINO


async def test_integers_stay_exact(load):
    ops = ["Add", "Mul", "Div", "Equal"]
    compute = await load(
        model(
            [*(node(op, "a b", op) for op in ops), node("ReduceSum", "a", "sum")],
            [tensor("a", "INT64"), tensor("b", "INT64")],
            [tensor(op, "BOOL" if op == "Equal" else "INT64") for op in ops]
            + [tensor("sum", "INT64", [1])],
        )
    )
    assert not (await compute.result({"a": longs(6), "b": longs(3)})).diverted
    for a, b in [(TIMESTAMP, 1), (2**24 + 1, 1), (2**24 + 1, 2**24), (99_999, 99_999)]:
        got = await compute(a=longs(a, a), b=longs(b, b))
        expected = [a + b, a * b, a // b, a == b, 2 * a]
        assert [got[name][0] for name in [*ops, "sum"]] == expected


async def test_a_large_constant_stays_exact(load):
    shift = await load(
        model(
            [node("Add", "x epoch", "y")],
            [tensor("x", "INT64")],
            [tensor("y", "INT64")],
            epoch=longs(TIMESTAMP),
        )
    )
    assert (await shift(x=longs(1)))["y"] == [TIMESTAMP + 1]
    assert "epoch" in shift.placement.fallback_reason


async def test_without_fallback_an_inexact_request_is_refused(load):
    add = await load(binary("Add", "INT64"), fallback=False)
    assert (await add(a=longs(2), b=longs(3)))["y"] == [5]
    with pytest.raises(InvalidRequest, match="input 'a' holds integers beyond"):
        await add(a=longs(TIMESTAMP), b=longs(1))


async def test_indices_are_bounded_also_through_a_cast_and_a_reshape(load):
    embed = await load(
        model(
            [
                node("Cast", "x", "wide", to=TensorProto.INT64),
                node("Reshape", "wide flat", "indices"),
                node("Gather", "table indices", "rows"),
                node("Relu", "rows", "y"),
            ],
            [tensor("x", "INT32", ["n", 1])],
            [tensor("y", shape=["n", 2])],
            table=TABLE,
            flat=longs(-1),
        )
    )
    assert embed.placement.provider == OPENVINO
    got = await embed(x=np.array([[4], [-5]], np.int32))
    assert_array_equal(got["y"], TABLE[[4, -5]])
    for index in (5, -6, 99_999):
        with pytest.raises(InvalidRequest, match=f"from -5 to 4, got {index}"):
            await embed(x=np.array([[index]], np.int32))


async def test_computed_indices_are_bounded(load):
    pick = await load(
        model(
            [node("Add", "i one", "next"), node("GatherElements", "x next", "y")],
            [tensor("x"), tensor("i", "INT64", ["m"])],
            [tensor("y", shape=["m"])],
            one=longs(1),
        )
    )
    with pytest.raises(InvalidRequest):
        await pick(x=floats(1, 2), i=longs(9_000_000))
    assert (await pick(x=floats(1, 2), i=longs(0)))["y"] == [2]


async def test_an_operator_that_openvino_gets_wrong_is_caught(load):
    pool = await load(
        unary(
            "MaxPool",
            shape=[1, 1, 2, 2],
            kernel_shape=[1, 1],
            strides=[2, 2],
            ceil_mode=1,
        )
    )
    got = await pool(x=floats(1, 2, 3, 4).reshape(1, 1, 2, 2))
    assert_array_equal(got["y"], floats(1).reshape(1, 1, 1, 1), strict=True)


async def test_inputs_that_are_sizes_are_verified_on_real_requests(load):
    fit = node("Resize", "x", "y", keep_aspect_ratio_policy="not_larger", axes=[2, 3])
    fit.input.extend(["", "", "sizes"])
    resize = await load(
        model(
            [fit],
            [tensor("x", shape=[1, 1, 2, 2]), tensor("sizes", "INT64", [2])],
            [tensor("y", shape=None)],
        )
    )
    got = await resize(x=np.ones((1, 1, 2, 2), np.float32), sizes=longs(7, 8))
    assert got["y"].shape == (1, 1, 7, 7)


async def test_a_loop_that_uses_an_outer_value_serves(load):
    body = graph(
        [node("Add", "before x", "after"), node("Identity", "go", "again")],
        [tensor("i", "INT64", []), tensor("go", "BOOL", []), tensor("before")],
        [tensor("again", "BOOL", []), tensor("after")],
    )
    loop = await load(
        model(
            [node("Loop", "times yes x", "y", body=body)],
            [tensor("x")],
            [tensor("y")],
            times=np.int64(3),
            yes=np.bool_(True),
        )
    )
    assert_array_equal((await loop(x=floats(1, 2)))["y"], [4, 8])


async def test_ranks_names_and_shared_dimensions_are_checked(load):
    scale = await load(
        model(
            [node("Mul", "a k", "scaled"), node("Sum", "scaled b bias", "y")],
            [
                tensor("a"),
                tensor("b"),
                tensor("k", shape=[]),
                tensor("bias", shape=[1]),
            ],
            [tensor("y")],
            bias=floats(1),
        )
    )
    good = {"a": floats(1, 2), "b": floats(0, 0), "k": np.array(2, np.float32)}
    assert_array_equal((await scale(**good))["y"], [3, 5])
    for change, message in [
        ({"k": floats(2, 3)}, r"'k' of model 'm': expected shape \[\], got \[2\]"),
        ({"other": floats(5)}, r"inputs \['a', 'b', 'k'\] and optionally \['bias'\]"),
        ({"b": floats(0, 0, 0)}, "expected dimension 'n'"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            await scale(**good | change)


async def test_nan_is_not_dropped(load):
    maximum = await load(binary("Max"))
    got = await maximum(a=floats(np.nan, 0), b=floats(1, 1))
    assert_array_equal(got["y"], [np.nan, 1])


async def test_a_nan_made_inside_the_graph_survives(load):
    logarithm = await load(
        model(
            [node("Log", "x", "log"), node("Relu", "log", "y")],
            [tensor("x")],
            [tensor("y")],
        )
    )
    assert_array_equal((await logarithm(x=floats(-1, 1)))["y"], [np.nan, 0])
    assert not (await logarithm.result({"x": floats(1, 2)})).diverted


async def test_an_infinity_made_inside_the_graph_survives(load):
    largest = await load(
        model(
            [node("Where", "mask x hidden", "shown"), node("ReduceMax", "shown", "y")],
            [tensor("x", shape=[64]), tensor("mask", "BOOL", [64])],
            [tensor("y", shape=[1])],
            hidden=floats(-np.inf),
        )
    )
    assert largest.placement.provider == OPENVINO
    got = await largest(x=np.ones(64, np.float32), mask=np.zeros(64, bool))
    assert got["y"] == [-np.inf]


async def test_memory_levels_off_under_many_shapes(load):
    convolve = await load(
        model(
            [node("Conv", "x w", "y")],
            [tensor("x", shape=[1, 1, "h", "w"])],
            [tensor("y", shape=None)],
            w=np.ones((4, 1, 3, 3), np.float32),
        )
    )
    memory = []
    for heights in (range(8, 28), range(28, 60)):
        for height in heights:
            for width in range(8, 68):
                got = await convolve(x=np.ones((1, 1, height, width), np.float32))
        memory.append(psutil.Process().memory_info().rss)
    assert_allclose(got["y"], 9)
    assert memory[1] - memory[0] < 40e6


@pytest.mark.parametrize("provider", [OPENVINO, CPU])
async def test_integer_division_cannot_kill_the_process(load, provider):
    divide = await load(
        model(
            [node("Div", "a b", "y"), node("Mod", "a b", "rest")],
            [tensor("a", "INT64"), tensor("b", "INT64")],
            [tensor("y", "INT64"), tensor("rest", "INT64")],
        ),
        providers=[provider],
    )
    for a, b in [(7, 0), (-(2**63), -1)]:
        with pytest.raises(InvalidRequest, match="integer division"):
            await divide(a=longs(a), b=longs(b))
    assert await divide(a=longs(7), b=longs(2)) == {"y": [3], "rest": [1]}


async def test_precision_is_f32_and_no_thread_is_pinned(load):
    weights = np.full((64, 64), 1 + 2**-12, np.float32)
    product = await load(
        model(
            [node("MatMul", "x w", "y")],
            [tensor("x", shape=["n", 64])],
            [tensor("y", shape=["n", 64])],
            w=weights,
        )
    )
    got = await product(x=np.ones((1, 64), np.float32))
    assert_array_equal(got["y"], 64 + 2**-6)  # bf16 would give 64.
    process = psutil.Process()
    for thread in process.threads():
        assert psutil.Process(thread.id).cpu_affinity() == process.cpu_affinity()


def test_an_npu_may_not_hand_the_model_to_the_cpu_unseen(tmp_path, monkeypatch):
    """No NPU is at hand, so this looks at what ONNX Runtime is asked for."""

    def session(path, options, **_):
        raise ValueError(
            options.get_session_config_entry("session.disable_cpu_ep_fallback")
        )

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(RunFailure, match=r"^1$"):
        open_openvino(tmp_path, SessionConfig(device="NPU"), 1)
