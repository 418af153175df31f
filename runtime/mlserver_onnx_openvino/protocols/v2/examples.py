"""Writes tensors as they stand in a request, for a user to try."""

import gzip
from typing import Any

from np_gzip_core.streams import to_base64
from np_gzip_core.tensors import datatype_of, to_bytes

from ...core.tensors import Array

_MAX_PLAIN_VALUES = 64


def input_entry(name: str, array: Array) -> dict[str, Any]:
    entry = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
    if array.size <= _MAX_PLAIN_VALUES:
        data = [v.decode() if type(v) is bytes else v for v in array.ravel().tolist()]
        return entry | {"parameters": {"content_type": "np"}, "data": data}
    chunk = to_base64(gzip.compress(to_bytes(array), mtime=0))
    return entry | {"parameters": {"content_type": "np_gzip"}, "data": [chunk]}
