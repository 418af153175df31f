"""Writes the files that hold a graph's large tensors, and says where a tensor lies."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..core.tensors import Array

# Smaller tensors stay in the graph, where shape inference can read them.
MIN_EXTERNAL_BYTES = 64 * 1024
_ALIGNMENT = 4096
_CHUNK_BYTES = 4 << 20


class Place(NamedTuple):
    """Where a tensor's bytes lie. `location` is relative to the graph's folder."""

    location: str
    offset: int
    length: int

    def chunks(self, folder: Path) -> Iterator[bytes]:
        """Yields the bytes in pieces, so that they are never all in memory."""
        with (folder / self.location).open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, self.length - start)
                chunk = file.read(size)
                if len(chunk) < size:
                    raise OSError(f"{file.name} was cut short while it was read")
                yield chunk


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def place_of(tensor: TensorProto) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    # The length is optional, and other tensors may follow in the same file.
    length = int(entries.get("length", 0)) or bytes_of(tensor)
    return Place(entries.get("location", ""), int(entries.get("offset", 0)), length)


def set_place(tensor: TensorProto, place: Place) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in zip(place._fields, place, strict=True):
        tensor.external_data.add(key=key, value=str(value))


def bits_of_each(tensor: TensorProto) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    for bits in (2, 4):
        if name in (f"INT{bits}", f"UINT{bits}") or name.startswith(f"FLOAT{bits}E"):
            return bits
    return 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def bytes_of(tensor: TensorProto) -> int:
    return -(-math.prod(tensor.dims) * bits_of_each(tensor) // 8)


class WeightsFile:
    """Appends tensors to a file of external data, which the first of them creates."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, chunks: Iterable[bytes | memoryview]) -> Place:
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.writelines(chunks)
            return Place(self._path.name, offset, file.tell() - offset)

    def add(self, name: str, values: Array) -> TensorProto:
        """Returns a new initializer. Small values stay in it."""
        if values.nbytes < MIN_EXTERNAL_BYTES:
            return numpy_helper.from_array(values, name)
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        return self.add_strips(name, kind, values.shape, [values])

    def add_strips(
        self, name: str, kind: int, shape: Sequence[int], strips: Iterable[Array]
    ) -> TensorProto:
        """Returns a new initializer, whose values come a few rows at a time."""
        tensor = TensorProto(name=name, data_type=kind, dims=shape)
        chunks = (np.ascontiguousarray(strip).data.cast("B") for strip in strips)
        set_place(tensor, self.append(chunks))
        return tensor


def keep_only(path: Path, places: Iterable[Place]) -> Mapping[Place, Place]:
    """Shrinks a file to these tensors, and returns the new place of each.

    They move towards its start, so this needs no more disk space than the file has.
    """
    moved = {}
    end = 0
    with path.open("r+b") as file:
        for place in sorted(places):
            offset = end + -end % _ALIGNMENT
            if offset < place.offset:
                file.seek(offset)
                file.writelines(place.chunks(path.parent))
            moved[place] = place._replace(offset=offset)
            end = offset + place.length
        file.truncate(end)
    return moved
