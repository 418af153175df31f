import numpy as np
import pytest

from mlserver_onnx_openvino.scheduling.rows import RowBatching

POLICY = RowBatching(8)


def inputs(**shapes):
    return {name: np.zeros(shape) for name, shape in shapes.items()}


def test_the_key_ignores_rows_and_the_order_of_inputs():
    key = POLICY.key(inputs(a=(1, 3), b=(1,)))
    assert key == POLICY.key(inputs(b=(5,), a=(5, 3)))
    assert key != POLICY.key(inputs(a=(1, 4), b=(1,)))


@pytest.mark.parametrize(
    "shapes", [{}, {"a": ()}, {"a": (0, 3)}, {"a": (2, 3), "b": (3,)}]
)
def test_a_request_without_common_rows_runs_alone(shapes):
    assert POLICY.key(inputs(**shapes)) is None


def test_an_output_with_other_rows_is_not_split():
    with pytest.raises(ValueError, match="expected 3 rows in output 'y'"):
        POLICY.split(inputs(y=(4, 1)), [inputs(a=(1,)), inputs(a=(2,))])
