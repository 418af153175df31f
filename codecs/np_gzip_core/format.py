"""`np_gzip` chunks to arrays and back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import FormatError, LimitError
from .limits import Allowance, over_limit
from .streams import (
    GZIP_MAGIC,
    OverflowingStream,
    compress,
    from_base64,
    inflate,
    inflates_to_prefix,
)
from .tensors import Array, from_bytes, to_bytes

CONTENT_TYPE = "np_gzip"
_NPY_MAGIC = b"\x93NUMPY"


def pack(array: Array) -> bytes:
    return compress(to_bytes(array))


def unpack(
    data: object, dtype: np.dtype[Any], shape: Sequence[int], allowance: Allowance
) -> Array:
    """Decode the chunks of a tensor whose shape has passed `reserve`."""
    stream = b"".join(map(gzip_bytes, data if isinstance(data, list) else [data]))
    size = math.prod(shape) * dtype.itemsize
    try:
        raw = inflate(stream, allowance.left if dtype.hasobject else size)
        return from_bytes(raw, dtype, shape, allowance)
    except FormatError as error:
        if inflates_to_prefix(stream, _NPY_MAGIC):
            raise FormatError(
                "np_gzip holds a .npy file: send array.tobytes(), not np.save()"
            ) from None
        if not isinstance(error, OverflowingStream):
            raise
    if dtype.hasobject:
        raise LimitError(over_limit("the inflated size of np_gzip data"))
    raise FormatError(f"expected {size} bytes for shape {list(shape)}, got more")


def gzip_bytes(chunk: object) -> bytes:
    if isinstance(chunk, str):
        return from_base64(chunk)
    if isinstance(chunk, bytearray | memoryview):
        chunk = bytes(chunk)
    if not isinstance(chunk, bytes):
        raise FormatError("expected base64 strings as np_gzip data")
    if chunk.startswith(GZIP_MAGIC):
        return chunk
    try:
        return from_base64(chunk)
    except FormatError:
        return chunk  # A zlib stream, or the rest of the chunk before.
