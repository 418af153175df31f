"""Writes the nodes of ONNX Runtime's fused operators for a decoder.

The fusion of an export and the conversion of a checkpoint both build on these.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.tensors import Array
from .builder import MICROSOFT, Builder

ATTENTION = "GroupQueryAttention"
RMS_NORM = "SimplifiedLayerNormalization"
TRANSPOSED_PRODUCT = "FusedMatMul"
# The attention's rotary tables are these two of its inputs.
COSINES_SLOT = 7
SINES_SLOT = 8
# With this `accuracy_level`, MatMulNBits rounds its input to 8 bits.
IN_INTEGERS = 4


@dataclass(frozen=True)
class AttentionForm:
    heads: int
    cached_heads: int
    scale: float
    # The scores are limited to this size by a tanh, unless it is 0.
    soft_cap: float
    # How many tokens each attends to, with itself, or -1 for all.
    window: int
    # The tables of a rotary embedding's cosines and sines, or nothing.
    rotary_tables: Sequence[str]


def attention(
    builder: Builder,
    form: AttentionForm,
    projections: Sequence[str],
    past: Sequence[str],
    lengths: Sequence[str],
    outputs: Sequence[str],
) -> str:
    """Adds a layer's attention. `outputs` are its result and the new keys and values.

    `projections` are the queries, keys and values, or one tensor that has all three.
    `lengths` are each row's last position, and the length of the longest row.
    """
    queries, keys, values = [*projections, "", ""][:3]
    return builder.op(
        ATTENTION,
        *(queries, keys, values, *past, *lengths, *form.rotary_tables),
        outputs=outputs,
        domain=MICROSOFT,
        num_heads=form.heads,
        kv_num_heads=form.cached_heads,
        scale=form.scale,
        softcap=form.soft_cap,
        local_window_size=form.window,
        do_rotary=int(bool(form.rotary_tables)),
    )


def rms_norm(
    builder: Builder, x: str, weight: str, epsilon: float, outputs: Sequence[str] = ()
) -> str:
    return builder.op(RMS_NORM, x, weight, outputs=outputs, epsilon=epsilon, axis=-1)


def rms_norm_of_sum(
    builder: Builder,
    terms: Sequence[str],
    weight: str,
    epsilon: float,
    outputs: Sequence[str] = (),
) -> tuple[str, str]:
    """Adds the norm of a sum of two tensors. Returns that norm, and the sum."""
    normed, total = outputs or (builder.name(), builder.name())
    builder.op(
        f"Skip{RMS_NORM}",
        *terms,
        weight,
        outputs=[normed, "", "", total],
        domain=MICROSOFT,
        epsilon=epsilon,
    )
    return normed, total


def rms_norm_of_heads(
    builder: Builder, x: str, weight: str, epsilon: float, head_size: int
) -> str:
    split = builder.op("Reshape", x, builder.ints(0, 0, -1, head_size))
    normed = rms_norm(builder, split, weight, epsilon)
    return builder.op("Reshape", normed, builder.ints(0, 0, -1))


def multiply_by_transposed(
    builder: Builder, x: str, rows: str, outputs: Sequence[str] = ()
) -> str:
    """Adds a product with a matrix that has a row for each column of the result."""
    return builder.op(
        TRANSPOSED_PRODUCT, x, rows, outputs=outputs, domain=MICROSOFT, transB=1
    )


def hadamard(size: int) -> Array:
    """Returns the orthonormal Hadamard matrix of a size that is a power of two."""
    indices = np.arange(size)
    is_negative = np.bitwise_count(np.bitwise_and.outer(indices, indices)) % 2
    return (np.where(is_negative, -1, 1) / math.sqrt(size)).astype(np.float32)
