"""What a load finds out about the time and memory that a request can take."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.backends import local
from mlserver_onnx_openvino.config.settings import ModelOptions
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError, TooLarge
from mlserver_onnx_openvino.loading.isolation import isolation_reason
from tests.support import graphs
from tests.support.graphs import chain, floats, longs, model, node, tensor

LENGTH = [node("Shape", "x", "shape"), node("Gather", "shape one", "length")]
TABLE = np.arange(20, dtype=np.float32)


def sliced():
    nodes = [
        node("Shape", "x", "length", start=1),
        node("Slice", "table zero length", "p"),
    ]
    return chain([*nodes, node("Add", "x p", "y")], table=TABLE, zero=longs(0))


def indexed(offset, *more, **constants):
    nodes = [node("Range", "zero length one", "r"), node("Add", "r offset", "i"), *more]
    return chain(
        [
            *LENGTH,
            *nodes,
            node("Gather", f"table {nodes[-1].output[0]}", "p"),
            node("Add", "x p", "y"),
        ],
        table=TABLE,
        zero=np.int64(0),
        one=np.int64(1),
        offset=np.int64(offset),
        **constants,
    )


def attention():
    turn = node("Transpose", "x", "t", perm=[0, 2, 1])
    return chain([turn, node("MatMul", "x t", "y")], ["n", "k", 4])


@pytest.mark.parametrize(
    ("onnx_model", "reason"),
    [
        (graphs.adder(1), None),
        (sliced(), None),
        (graphs.counter(), "Loop"),
        (graphs.enlarger(), "set the size of a Resize"),
        (attention(), "can grow far larger"),
        (chain([node("Tile", "x times", "y")], times=longs(1, 5000)), "far larger"),
        (graphs.heavy(2900), "34 MB of weights"),
    ],
)
def test_which_models_are_isolated(open_model, onnx_model, reason):
    plan = open_model(onnx_model).plan
    assert plan.compile_seconds > 0
    plan.compile_seconds = 0
    found = isolation_reason(ModelOptions(), plan)
    assert found is None if reason is None else reason in found
    plan.compile_seconds = 1
    assert isolation_reason(ModelOptions(), plan)
    assert not isolation_reason(ModelOptions(isolation="none"), plan)


async def test_a_bound_without_a_process_is_a_load_error(load):
    with pytest.raises(LoadError, match="`max_run_seconds` needs a process"):
        await load(graphs.adder(1), isolation="none", max_run_seconds=1)


@pytest.mark.parametrize(
    ("onnx_model", "longest"),
    [
        (sliced(), [20]),
        (indexed(0), [20]),
        (indexed(2), [18]),
        (indexed(0, node("Min", "i last", "j"), last=np.int64(19)), []),
    ],
)
def test_a_table_of_positions_shows_the_longest_input(open_model, onnx_model, longest):
    limits = open_model(onnx_model).plan.guards.length_limits
    assert [(x.places, x.longest) for x in limits] == [
        ((("x", 1),), n) for n in longest
    ]


async def test_a_longer_input_is_refused_by_name(load):
    served = await load(sliced())
    assert_array_equal((await served(x=np.zeros((1, 20), "f")))["y"], [TABLE])
    with pytest.raises(InvalidRequest, match=r"input 'x' .* at most 20 on axis 1"):
        await served(x=np.zeros((1, 21), "f"))


def test_a_request_whose_tensors_cannot_fit_is_refused_before_its_run(open_model):
    tile = chain([node("Tile", "x times", "y")], times=longs(1, 100))
    served = open_model(tile, max_memory_bytes=400_000)
    assert served(x=np.ones((1, 1000), "f"))["y"].nbytes == 400_000
    with pytest.raises(TooLarge, match=r"at least 400400 bytes.*max_memory_bytes"):
        served(x=np.ones((1, 1001), "f"))


async def test_more_rows_than_a_batch_run_in_pieces(load):
    divide = model(
        [node("Div", "a b", "y")],
        [tensor("a", "INT64"), tensor("b", "INT64")],
        [tensor("y", "INT64")],
    )
    served, a = await load(divide, max_batch_size=8), np.arange(1, 21)
    whole, short = await asyncio.gather(
        served.result({"a": a * a, "b": a}), served(a=longs(6), b=longs(2))
    )
    assert_array_equal(whole.outputs["y"], a, strict=True)
    assert (max(whole.batch_rows), short["y"]) == (8, 3)
    ones = np.ones(102_400, np.int64)
    assert max((await served.result({"a": ones, "b": ones})).batch_rows) == 100
    with pytest.raises(InvalidRequest, match="division by zero"):
        await served(a=a, b=a - 19)


async def test_rows_that_depend_on_each_other_run_whole(load):
    served = await load(graphs.unary("Softmax", axis=0), max_batch_size=2)
    result = await served.result({"x": floats(1, 1, 1, 1)})
    assert (result.outputs["y"].tolist(), result.batch_rows) == ([0.25] * 4, (4,))


async def test_an_optional_scalar_may_come_first_in_a_batched_model(load):
    onnx_model = graphs.adder(1)
    onnx_model.graph.input.append(tensor("amount", shape=[]))
    served = await load(onnx_model, max_batch_size=2)
    assert served.backend.info.max_batch_size == 2
    reply = await served(amount=np.array(5, "f"), x=np.zeros((3, 1), "f"))
    assert reply["y"].tolist() == [[5]] * 3


async def test_slow_rows_run_in_pieces_without_any_setting(load_here, monkeypatch):
    served, x = await load_here(graphs.adder(1)), np.arange(40, dtype="f")[:, None]
    assert (await served.result({"x": x})).batch_rows == (40,)
    monkeypatch.setattr(local, "_PIECE_SECONDS", 0)
    result = await served.result({"x": x})
    assert_array_equal(result.outputs["y"], x + 1)
    assert result.batch_rows == (1,) * 40
