"""Token ids in and out, in the tensors of Triton's FasterTransformer backend.

This is what `infer:raw` takes on a model that generates text.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from np_gzip_core.limits import max_request_bytes

from ...core.errors import InvalidRequest
from ...core.tensors import Signature, Tensors, TensorSpec

# These inputs have a value for each row. Each entry has the datatype, and the parameter
# that the input sets.
_OPTIONAL = {
    "runtime_top_k": ("UINT32", "top_k"),
    "runtime_top_p": ("FP32", "top_p"),
    "temperature": ("FP32", "temperature"),
    "repetition_penalty": ("FP32", "repetition_penalty"),
    "random_seed": ("UINT64", "seed"),
    "beam_width": ("UINT32", "beam_width"),
    "len_penalty": ("FP32", "length_penalty"),
}
_PARAMETERS = {"max_output_len": "max_tokens"} | {
    name: key for name, (_, key) in _OPTIONAL.items()
}


def _column(name: str, datatype: str) -> TensorSpec:
    return TensorSpec(name, datatype, (-1, 1))


SIGNATURE = Signature(
    (
        TensorSpec("input_ids", "UINT32", (-1, -1)),
        _column("sequence_length", "UINT32"),
        _column("max_output_len", "UINT32"),
    ),
    (
        TensorSpec("output_ids", "INT32", (-1, -1, -1)),
        TensorSpec("sequence_length", "INT32", (-1, -1)),
    ),
    tuple(_column(name, datatype) for name, (datatype, _) in _OPTIONAL.items()),
)


def read_rows(
    inputs: Tensors, longest: int
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yields each row's prompt and parameters.

    No row may ask for over `longest` tokens.
    """
    rows, width = inputs["input_ids"].shape
    for name, array in inputs.items():
        if len(array) != rows:
            raise InvalidRequest(
                f"input {name!r}: expected {rows} rows as in 'input_ids', "
                f"got {len(array)}"
            )
    widths = inputs.get("beam_width", 1)
    if len(np.unique(widths)) > 1:
        raise InvalidRequest("input 'beam_width': expected the same value in each row")
    # The reply has four bytes for each token that any beam may make.
    beams = max(int(np.max(widths)), 1)
    longest = min(longest, max(max_request_bytes() // 4 // rows // beams, 1))
    for name, highest in (("sequence_length", width), ("max_output_len", longest)):
        if not 1 <= inputs[name].min() <= inputs[name].max() <= highest:
            raise InvalidRequest(f"input {name!r}: expected values from 1 to {highest}")
    for row, ids in enumerate(inputs["input_ids"]):
        parameters = {
            key: inputs[name][row].item()
            for name, key in _PARAMETERS.items()
            if name in inputs
        }
        # As in that backend, the reply has each of the beams, best first.
        parameters["n"] = beams
        yield ids[: inputs["sequence_length"][row].item()].tolist(), parameters


def write_rows(generated: Sequence[Sequence[int]], inputs: Tensors) -> Tensors:
    rows = len(inputs["input_ids"])
    longest = inputs["max_output_len"].max()
    ids = np.zeros((len(generated), longest), np.int32)
    for row, tokens in enumerate(generated):
        ids[row, : len(tokens)] = tokens
    ids = ids.reshape(rows, -1, longest)
    lengths = np.array(list(map(len, generated)), np.int32).reshape(rows, -1)
    return {"output_ids": ids, "sequence_length": lengths}
