"""Reads the tensors of a checkpoint in safetensors, whether or not it is sharded."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Importing this gives NumPy the type bfloat16.
import ml_dtypes  # noqa: F401
import numpy as np
import safetensors

from ...config.files import refuse_placeholder
from ...config.hub.folder import HubFile, parse
from ...core.errors import LoadError
from ...core.paths import within
from ...core.tensors import Array
from .errors import Unsupported

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32")


class _ShardIndex(HubFile):
    weight_map: dict[str, str]


def shard_names(folder: Path) -> list[str]:
    """Returns the files that transformers would load. Only the index need be there."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    return sorted(set(parse(_ShardIndex, folder / INDEX_FILE).weight_map.values()))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. Indexing it reads a range of its rows, in FP32."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    # It gets the number of values that each read returns.
    on_read: Callable[[int], None]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: slice) -> Array:
        # The library maps the file, and all that was read stays resident until it is
        # closed. So each read opens it anew.
        with _opened(self.path) as file:
            values: Array = file.get_slice(self.name)[rows].astype(np.float32)
        if not np.isfinite(values).all():
            raise LoadError(f"the weight {self.name!r} holds NaN or infinity")
        self.on_read(values.size)
        return values


def read_tensors(
    folder: Path, on_read: Callable[[int], None]
) -> dict[str, StoredTensor]:
    """Reads only the files' headers."""
    tensors: dict[str, StoredTensor] = {}
    for shard in shard_names(folder):
        path = within(folder, shard, "the shard")
        with _opened(path) as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                shape = tuple(header.get_shape())
                dtype = header.get_dtype()
                if dtype not in _FLOATS:
                    raise Unsupported(f"its weight {name!r:.100} is of type {dtype}")
                if name in tensors:
                    raise LoadError(f"two shards have the weight {name!r:.100}")
                tensors[name] = StoredTensor(path, name, shape, dtype, on_read)
    return tensors


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        refuse_placeholder(path)
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise LoadError(
            f"{path} is corrupt or cut short ({error}): copy or download it again"
        ) from None
