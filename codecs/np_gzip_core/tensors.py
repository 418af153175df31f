"""V2 datatypes, and tensors as little-endian, row-major bytes."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import FormatError
from .limits import Allowance
from .streams import Buffer

Array = NDArray[Any]

MAX_RANK = 32
# What a BYTES element costs beside its content: a pointer and an object's header.
ELEMENT_OVERHEAD = 48

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# Up to this many bytes, a copy of an array costs less than a view of it.
_QUICKER_TO_COPY = 16 * 1024
_LENGTH = struct.Struct("<I")


def dtype_of(datatype: object) -> np.dtype[Any]:
    dtype = DTYPES.get(datatype.upper()) if isinstance(datatype, str) else None
    if dtype is None:
        raise FormatError(
            f"expected a datatype among {', '.join(DTYPES)}, got {datatype!r:.40}"
        )
    return dtype


def datatype_name(dtype: np.dtype[Any]) -> str:
    """V2's name for a dtype. Where V2 has none, numpy's name, for error messages."""
    return _DATATYPES.get(dtype) or str(dtype)


def datatype_of(array: Array) -> str:
    """The datatype as which an array is sent, whatever its byte order."""
    if name := _DATATYPES.get(array.dtype):
        return name
    if array.dtype.kind in "SUT":
        return "BYTES"
    name = _DATATYPES.get(array.dtype.newbyteorder("<"))
    if name is None:
        raise FormatError(f"V2 has no datatype for {array.dtype}")
    return name


def reserve(shape: object, dtype: np.dtype[Any], allowance: Allowance) -> Sequence[int]:
    """Check a declared shape, and charge for it before anything is allocated."""
    if not isinstance(shape, list):
        raise FormatError(f"expected a list for shape, got {shape!r:.40}")
    if len(shape) > MAX_RANK:
        raise FormatError(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    for axis, size in enumerate(shape):
        if type(size) is float and size.is_integer():
            size = shape[axis] = int(size)
        if type(size) is not int or size < 0:
            raise FormatError(
                f"expected a shape of whole numbers from 0 up, got {shape!r:.80}"
            )
    # An empty tensor takes no room, but a model may allocate by its other dimensions.
    charged = math.prod(shape) or math.prod(size for size in shape if size)
    allowance.spend(charged * (ELEMENT_OVERHEAD if dtype.hasobject else dtype.itemsize))
    return shape


def from_bytes(
    raw: Buffer, dtype: np.dtype[Any], shape: Sequence[int], allowance: Allowance
) -> Array:
    """View `raw` as a tensor whose shape has passed `reserve`."""
    count = math.prod(shape)
    if dtype.hasobject:
        allowance.spend(len(raw))
        return _unframe(memoryview(raw), count).reshape(shape)
    if len(raw) != count * dtype.itemsize:
        raise FormatError(
            f"expected {count * dtype.itemsize} bytes for {_DATATYPES[dtype]} "
            f"{list(shape)}, got {len(raw)}"
        )
    array = np.ndarray(shape, dtype, raw)
    if dtype.kind == "b" and count and array.view(np.uint8).max() > 1:
        raise FormatError("expected each BOOL byte to be 0 or 1")
    return array


def _unframe(raw: memoryview, count: int) -> Array:
    elements = np.empty(count, object)
    end = 0
    for index in range(count):
        start = end + _LENGTH.size
        end = start + (_LENGTH.unpack_from(raw, end)[0] if start <= len(raw) else 0)
        if end > len(raw):
            raise FormatError(
                f"expected {count} BYTES elements, each a 4-byte length and its bytes, "
                f"but the data ends after {index}"
            )
        elements[index] = bytes(raw[start:end])
    if end != len(raw):
        raise FormatError(f"{len(raw) - end} bytes follow the {count} BYTES elements")
    return elements


def to_bytes(array: Array) -> Buffer:
    dtype = array.dtype
    if array.nbytes <= _QUICKER_TO_COPY and dtype in _DATATYPES and not dtype.hasobject:
        return array.tobytes()
    datatype = datatype_of(array)
    if datatype != "BYTES":
        return np.ascontiguousarray(array, DTYPES[datatype]).ravel().view(np.uint8).data
    framed = bytearray()
    for element in array.flat:
        content = element.encode() if isinstance(element, str) else element
        if not isinstance(content, bytes):
            raise FormatError(f"expected bytes or str, got {type(content).__name__}")
        framed += _LENGTH.pack(len(content)) + content
    return framed
