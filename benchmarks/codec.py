"""`np_gzip` on the photo tensor, beside the standard library. Both include base64."""

import base64
import gzip
import timeit

import numpy as np

from mlserver_np_gzip import NumpyGzipCodec

from .workloads import photo


def table() -> str:
    array = photo()
    theirs = base64.b64encode(gzip.compress(array.tobytes())).decode()
    ours = NumpyGzipCodec.encode_input("x", array)
    received = ours.model_copy(update={"data": [theirs]})
    steps = {
        "encode": (
            lambda: base64.b64encode(gzip.compress(array.tobytes())).decode(),
            lambda: NumpyGzipCodec.encode_input("x", array),
        ),
        "decode": (
            lambda: np.frombuffer(gzip.decompress(base64.b64decode(theirs)), "f"),
            lambda: NumpyGzipCodec.decode_input(received),
        ),
    }
    lines = ["| Codec | Standard library | Ours | Ratio |", "|---|--:|--:|--:|"]
    for name, pair in steps.items():
        rounds = [
            [timeit.timeit(step, number=3) / 3 for step in pair] for _ in range(9)
        ]
        slow, fast = np.median(rounds, axis=0) * 1000
        lines.append(f"| {name} | {slow:.1f} ms | {fast:.2f} ms | {slow / fast:.1f}x |")
    lines.append(
        f"| size | {len(theirs) // 1000} KB | {len(ours.data[0]) // 1000} KB | |"
    )
    return "\n".join(lines)
