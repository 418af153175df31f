"""A message between two processes: a pickled value, and tensors as their own bytes.

Large numeric tensors are never pickled or copied here. Anything else that is large,
such as a tensor of many strings, is pickled in a thread and in small steps.
"""

import asyncio
import pickle
import struct
from typing import Any

import numpy as np

from np_gzip_core.streams import Buffer

from ...core.tensors import Tensors

# A body is the length of its pickle, the pickle, and then each tensor that is not in
# it.
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)
_INLINE_BYTES, _INLINE_OBJECTS = 64 * 1024, 1024
_NUMERIC = "fiub"


class _NeedsThread(Exception):
    pass


def pack_value(value: Any, entries: dict[str, Any] | None = None) -> list[Buffer]:
    """The parts of a body that has no tensors outside its pickle."""
    pickled = pickle.dumps((value, entries or {}), pickle.HIGHEST_PROTOCOL)
    return [_LENGTH.pack(len(pickled)), pickled]


def pack_small(value: Any, tensors: Tensors) -> list[Buffer] | None:
    """The parts of a body, or None if the tensors need `pack`. `value` must be small.

    For the usual small request, this takes half of the time that `pack` does.
    """
    entries, room = {}, _INLINE_BYTES // 2
    for name, array in tensors.items():
        dtype, room = array.dtype, room - array.nbytes
        if room < 0 or dtype.kind not in _NUMERIC:
            return None
        entries[name] = array.shape, dtype.str, array.tobytes()
    return pack_value(value, entries)


async def pack(value: Any, tensors: Tensors) -> list[Buffer]:
    """The parts of a body. They refer to the tensors, which must not change."""
    try:
        return _pack(value, tensors, inline=True)
    except _NeedsThread:
        return await asyncio.to_thread(_pack, value, tensors, inline=False)


async def unpack(body: memoryview) -> tuple[Any, Tensors]:
    """The tensors may be views of `body`, and may be read-only."""
    if len(body) <= _INLINE_BYTES or _LENGTH.unpack_from(body)[0] <= _INLINE_BYTES:
        return unpack_small(body)
    return await asyncio.to_thread(unpack_small, body)


def unpack_small(body: memoryview) -> tuple[Any, Tensors]:
    """As `unpack`, on the calling thread."""
    end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
    pickled = body[_LENGTH.size : end]
    is_small = len(pickled) <= _INLINE_BYTES
    value, tensors = (
        pickle.loads(pickled) if is_small else pickle.load(_Reader(pickled))
    )
    for name, entry in tensors.items():
        if type(entry) is not tuple:
            continue
        shape, dtype, data = entry
        if data is None:
            start = end + -end % _ALIGNMENT
            tensors[name] = np.ndarray(shape, dtype, body, start)
            end = start + tensors[name].nbytes
        else:
            tensors[name] = np.ndarray(shape, dtype, data)
    return value, tensors


def _pack(value: Any, tensors: Tensors, inline: bool) -> list[Buffer]:
    entries: dict[str, Any] = {}
    arrays = []
    for name, array in tensors.items():
        is_numeric = array.dtype.kind in _NUMERIC
        if not (is_numeric and array.flags.c_contiguous):
            most = _INLINE_BYTES // array.itemsize if is_numeric else _INLINE_OBJECTS
            if inline and array.size > most:
                raise _NeedsThread
        if is_numeric:
            entries[name] = array.shape, array.dtype.str, None
            arrays.append(array.ravel())
        else:
            entries[name] = array
    writer = _Writer(_INLINE_BYTES if inline else None)
    pickle.dump((value, entries), writer, pickle.HIGHEST_PROTOCOL)
    parts: list[Buffer] = [_LENGTH.pack(writer.size), *writer.parts]
    end = _LENGTH.size + writer.size
    for array in arrays:
        padding = -end % _ALIGNMENT
        parts += [_PADDING[:padding], array.data.cast("B") if array.size else b""]
        end += padding + array.nbytes
    return parts


class _Writer:
    """`pickle` calls this for each 64 KiB, and Python can switch threads only then."""

    def __init__(self, limit: int | None) -> None:
        self.parts: list[Buffer] = []
        self.size, self._limit = 0, limit

    def write(self, data: Any) -> None:
        part = memoryview(data).cast("B")
        self.size += len(part)
        if self._limit and self.size > self._limit:
            raise _NeedsThread
        self.parts.append(part)


class _Reader:
    """The counterpart of `_Writer`."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def read(self, size: int) -> bytes:
        part, self._data = self._data[:size], self._data[size:]
        return bytes(part)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("only the oldest protocols have lines")
