from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mlserver_onnx_openvino.loading.cache_format import dumps, loads
from tests.support import v2

scalars = (
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
values = st.recursive(
    scalars | st.frozensets(st.text()) | st.lists(st.text()).map(Counter),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(scalars, inner),
    max_leaves=6,
)


@given(values)
def test_a_value_keeps_its_type(value):
    copy = loads(dumps(value))
    assert copy == value and type(copy) is type(value)


@pytest.mark.parametrize("datatype", v2.DATATYPES)
def test_an_array_keeps_its_values(datatype):
    array = v2.extremes(datatype)
    assert_array_equal(loads(dumps(array)), array, strict=True)


def test_no_other_class_is_written_or_read():
    with pytest.raises(TypeError):
        dumps(np.random.default_rng())
    with pytest.raises(KeyError):
        loads(b'{"Popen": [["args", "true"]]}')
