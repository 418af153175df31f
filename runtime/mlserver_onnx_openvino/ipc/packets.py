"""A message between two processes: a pickle, and then the bytes of each of its arrays.

Numeric arrays are never copied here. A large pickle, as of a tensor of many strings, is
written and read in a thread.
"""

import asyncio
import io
import math
import pickle
import struct
from typing import Any

from np_gzip_core.streams import Buffer

# Each section is preceded by its length, and starts at a multiple of this.
_ALIGNMENT = 64
_LENGTH = struct.Struct(f"<Q{_ALIGNMENT - 8}x")
_INLINE_BYTES = 64 * 1024


class _NeedsThread(Exception):
    pass


class _File(io.BytesIO):
    """A buffer whose methods are Python code, so that other threads can run during a
    pickle.

    `pickle` calls it for each 64 KiB, and Python can switch threads only then.
    """

    limit = math.inf

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit:
            raise _NeedsThread
        return super().write(data)

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)


def pack_now(value: Any, limit: float = math.inf) -> list[Buffer]:
    """Returns the parts of a body.

    They refer to the value's arrays, which must not change.
    """
    file = _File()
    arrays = list[pickle.PickleBuffer]()
    parts = list[Buffer]()
    file.limit = limit
    pickle.dump(value, file, protocol=5, buffer_callback=arrays.append)
    for section in (memoryview(file.getvalue()), *(array.raw() for array in arrays)):
        size = len(section)
        parts += [_LENGTH.pack(size), section, bytes(-size % _ALIGNMENT)]
    return parts


def unpack_now(body: memoryview) -> Any:
    """Returns the value. Its arrays are views of `body`, and may be read-only."""
    sections = []
    while body:
        (size,) = _LENGTH.unpack_from(body)
        body = body[_LENGTH.size :]
        sections.append(body[:size])
        body = body[size + -size % _ALIGNMENT :]
    return pickle.load(_File(sections[0]), buffers=sections[1:])


async def pack(value: Any) -> list[Buffer]:
    try:
        return pack_now(value, _INLINE_BYTES)
    except _NeedsThread:
        return await asyncio.to_thread(pack_now, value)


async def unpack(body: memoryview) -> Any:
    if _LENGTH.unpack_from(body)[0] <= _INLINE_BYTES:
        return unpack_now(body)
    return await asyncio.to_thread(unpack_now, body)
