"""Whether the graph lets one caller's rows affect another's."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.graphs import chain, longs, node

F = np.float32
# No probe comes near this, so only the graph can show what happens beyond it.
BEYOND = {"limit": F(1e11), "one": F(1), "two": F(2)}
SCALED = [
    node("Greater", "statistic limit", "is_wide"),
    node("Where", "is_wide two one", "scale"),
    node("Div", "x scale", "y"),
]
ROW_COUNT = [node("Shape", "x", "shape"), node("Gather", "shape first", "rows")]
MIXING = {
    "a maximum of everything": [node("ReduceMax", "x", "statistic")],
    "a running sum of the rows": [node("CumSum", "x first", "statistic")],
    "the first row": [node("Gather", "x first", "statistic")],
    "the rows backwards": [node("Slice", "x last start zero last", "statistic")],
    "a product of the rows": [
        node("Transpose", "x", "t"),
        node("MatMul", "x t", "square"),
        node("MatMul", "square x", "statistic"),
    ],
    "a reshape that scrambles them": [
        node("Reshape", "x four_rows", "scrambled"),
        node("ReduceMax", "scrambled zero", "largest"),
        node("Transpose", "largest", "statistic"),
    ],
    "the number of rows": [
        *ROW_COUNT,
        node("Cast", "rows", "statistic", to=TensorProto.FLOAT),
    ],
}
APART = {
    "a maximum of each row": [node("ReduceMax", "x last", "statistic")],
    "rows on another axis": [
        node("Transpose", "x", "t"),
        node("Softmax", "t", "s", axis=0),
        node("Transpose", "s", "statistic"),
    ],
    "heads folded into the rows": [
        node("Reshape", "x pairs", "heads"),
        node("Softmax", "heads", "s"),
        node("Shape", "x", "shape"),
        node("Reshape", "s shape", "statistic"),
    ],
    "rows folded into the steps": [
        node("Transpose", "x", "t"),
        node("Reshape", "t column", "flat"),
        node("Relu", "flat", "r"),
        node("Reshape", "r four_rows", "steps"),
        node("Transpose", "steps", "statistic"),
    ],
}
CONSTANTS = {
    "first": np.int64(0),
    "zero": longs(0),
    "last": longs(-1),
    "start": longs(-(2**63)),
    "four_rows": longs(4, -1),
    "pairs": longs(-1, 2),
    "column": longs(-1, 1),
}


def reason_not_to_batch(open_model, nodes):
    onnx_model = chain([*nodes, *SCALED], ["n", 4], **BEYOND, **CONSTANTS)
    return open_model(onnx_model, max_batch_size=8).plan.unbatched_reason


@pytest.mark.parametrize("case", MIXING)
def test_rows_that_mix_only_on_rare_values_are_not_batched(open_model, case):
    reason = reason_not_to_batch(open_model, MIXING[case])
    assert "depend on each other at" in reason or "the number of rows" in reason


@pytest.mark.parametrize("case", APART)
def test_rows_that_stay_apart_are_batched(open_model, case):
    assert reason_not_to_batch(open_model, APART[case]) is None
