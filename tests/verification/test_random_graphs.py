"""A few of the random graphs that `make conformance` sends through a server."""

import numpy as np
import pytest

from mlserver_onnx_openvino.core.errors import InvalidRequest
from tests.heavy.conformance.oracle import Invalid, Oracle
from tests.heavy.conformance.random_graphs import generate
from tests.heavy.conformance.random_steps import STEPS
from tests.support.graphs import chain, floats, node


@pytest.mark.parametrize("seed", range(20))
def test_each_request_gets_the_right_answer_or_is_invalid(open_model, seed):
    graph = generate(seed, STEPS)
    served, oracle = open_model(graph.model), Oracle(graph.model)
    for style, inputs in graph.requests:
        try:
            outputs = served(**inputs)
        except InvalidRequest:
            with pytest.raises(Invalid):
                oracle.answer(inputs)
        else:
            assert oracle.fault(inputs, outputs) is None, style


def test_the_oracle_excuses_rounding_and_nothing_else():
    nodes = [node("Div", "x d", "q"), node("Floor", "q", "y")]
    oracle = Oracle(chain(nodes, ["n"], d=np.float32(41)))
    assert oracle.fault({"x": floats(41)}, {"y": floats(0)}) == "y has 0.0 for 1.0"
    nearly = np.nextafter(floats(41), 0)
    assert oracle.fault({"x": nearly}, {"y": floats(1)}) is None
