"""Inputs for property tests."""

import copy

from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support import v2

_WORDS = st.sampled_from(
    ["FP32", "INT8", "BYTES", "np_gzip", "base64", "x", "data", "content_type", "id"]
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 5)
    | st.integers()
    | st.floats()
    | _WORDS
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3)
    ),
    max_leaves=6,
)


@st.composite
def tensors(draw):
    dtype = v2.dtype_of(draw(st.sampled_from(v2.DATATYPES)))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    elements = st.text(max_size=6).map(str.encode) if dtype.hasobject else None
    return draw(arrays.arrays(dtype, shape, elements=elements))


@st.composite
def with_one_value_changed(draw, message):
    message = holder = copy.deepcopy(message)
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = draw(st.sampled_from(keys))
        inner = holder[key]
        if not (isinstance(inner, dict | list) and inner and draw(st.integers(0, 3))):
            holder[key] = draw(json_values)
            return message
        holder = inner


@st.composite
def with_bytes_changed(draw, data):
    at = draw(st.integers(0, len(data)))
    marks = st.sampled_from(
        [b"[", b"]", b",", b'"', b"{", b"}", b" ", b"-", b"e", b"0"]
    )
    inserted = draw(marks | st.binary(max_size=3))
    return data[:at] + inserted + data[at + draw(st.integers(0, 3)) :]
