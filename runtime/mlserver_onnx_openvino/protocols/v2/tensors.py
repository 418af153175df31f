"""The values of a V2 request's inputs, in any of their encodings, to arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from np_gzip_core.errors import FormatError
from np_gzip_core.format import unpack
from np_gzip_core.limits import Allowance
from np_gzip_core.streams import from_base64
from np_gzip_core.tensors import from_bytes

from ...core.errors import InvalidRequest, RequestError
from ...core.tensors import Array, Tensors
from ..codec import INLINE_BYTES, NeedsThread
from .elements import check_nesting, flatten, narrow, to_array
from .json_numbers import NumberSpan
from .request import BASE64, NP_GZIP, TABULAR, InputHeader, RequestHeader, about_input


def read_tensors(
    header: RequestHeader, values: Sequence[Any], inline: bool
) -> tuple[Tensors, int]:
    """Returns the inputs, and the bytes that they take.

    `values` has each input's `data`. Besides what JSON can hold, that may be a
    `NumberSpan`, an array of a wider type, or a memoryview of the tensor's bytes.
    """
    allowance = Allowance(header.declared_bytes)
    inputs = {}
    for index, tensor in enumerate(header.inputs):
        try:
            inputs[tensor.name] = _read_tensor(tensor, values[index], allowance, inline)
        except (FormatError, RequestError) as error:
            raise about_input(tensor.name, error) from None
    return inputs, allowance.spent


def _read_tensor(
    tensor: InputHeader, data: Any, allowance: Allowance, inline: bool
) -> Array:
    dtype = tensor.dtype
    shape = tensor.shape
    if data is None:
        raise InvalidRequest(
            'expected "data", or binary data and an Inference-Header-Content-Length'
        )
    if tensor.content_type == NP_GZIP:
        if inline and (dtype.hasobject or allowance.spent > INLINE_BYTES):
            raise NeedsThread
        if type(data) is NumberSpan and not math.prod(shape):
            return data.read(dtype, shape)
        return unpack(data, dtype, shape, allowance)
    # MLServer's codecs write NaN as null.
    has_nulls = tensor.content_type in TABULAR and dtype.kind == "f"
    if type(data) is memoryview:
        if inline and dtype.hasobject and len(data) > INLINE_BYTES:
            raise NeedsThread
        array = from_bytes(data, dtype, shape, allowance)
    elif type(data) is NumberSpan:
        array = (data.with_nulls_as_nan() if has_nulls else data).read(dtype, shape)
    elif type(data) is np.ndarray:
        check_nesting([len(data)], shape)
        array = narrow(data, dtype).reshape(shape)
    else:
        values, nesting = flatten(data if type(data) is list else [data])
        if has_nulls:
            values = [math.nan if value is None else value for value in values]
        array = to_array(values, dtype)
        check_nesting(nesting, shape)
        array = array.reshape(shape)
        if dtype.hasobject:
            allowance.spend(sum(map(len, array.flat)))
    if tensor.content_type == BASE64 and dtype.hasobject:
        decoded = np.fromiter(map(from_base64, array.flat), object, array.size)
        return decoded.reshape(shape)
    return array
