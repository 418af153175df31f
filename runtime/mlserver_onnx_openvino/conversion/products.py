"""Writes the nodes of a quantised matrix product, or of a look-up in a quantised table.

Activations are quantised token by token. So no sequence affects another, and the model
still batches at any lengths.
"""

import math

import numpy as np
from onnx import TensorProto

from ..core.tensors import Array
from ..graph.builder import MICROSOFT, Builder
from ..graph.fused import IN_INTEGERS, hadamard
from .matrix import Matrix

BLOCK = 32
_ROTATED = 64
# A block's extreme value is tried at each of these levels, and the best fit is kept.
_EXTREME_LEVELS = {8: (-128,), 4: (-7.1, -7.55, -8, -8.45, -8.9)}


def multiply(builder: Builder, x: str, matrix: Matrix, bits: int) -> str:
    """Adds the product that is fastest on the CPU provider for that many bits."""
    if bits == 8:
        return _multiply_by_rows(builder, x, matrix)
    return multiply_by_blocks(builder, x, matrix, bits)


def _multiply_by_rows(builder: Builder, x: str, matrix: Matrix) -> str:
    """Adds an 8-bit product, with one scale for each token and one for each row.

    That is the fastest product, but a few activations are far larger than the rest.
    Rotating both sides by a Hadamard matrix spreads those out, and leaves the result as
    it is.
    """
    op = builder.op
    size = math.gcd(matrix.columns, _ROTATED)
    rotation = hadamard(size)
    flat = op("Reshape", x, builder.ints(-1, size))
    x = op("Reshape", op("MatMul", flat, builder.weight(rotation)), op("Shape", x))
    largest = builder.on_axes("ReduceMax", op("Abs", x), [-1])
    step = builder.weight(np.float32(1 / 127))
    zero = builder.weight(np.uint8(128))
    # A row of zeros becomes NaN here, and zeros again through the last factor.
    levels = op("QuantizeLinear", op("Div", x, largest), step, zero)
    values, scales = _in_rows(matrix, rotation)
    weights = builder.weight(values)
    operands = levels, weights, step, builder.weight(scales), zero, zero
    return op("Mul", op("MatMulIntegerToFloat", *operands, domain=MICROSOFT), largest)


def multiply_by_blocks(builder: Builder, x: str, matrix: Matrix, bits: int) -> str:
    """Adds a product whose weights have one scale for each block of a row."""
    values, scales = _in_blocks(matrix, bits)
    return builder.op(
        "MatMulNBits",
        x,
        builder.weight(values),
        builder.weight(scales),
        domain=MICROSOFT,
        N=matrix.rows,
        K=matrix.columns,
        bits=bits,
        block_size=BLOCK,
        accuracy_level=IN_INTEGERS,
    )


def look_up(builder: Builder, ids: str, table: Matrix) -> str:
    """Adds a look-up of embeddings in an 8-bit table."""
    op = builder.op
    values, scales = _in_blocks(table, 8)
    floats = builder.cast(op("Gather", builder.weight(values), ids), TensorProto.FLOAT)
    centred = op("Sub", floats, builder.weight(np.float32(128)))
    blocks = op("Mul", centred, op("Gather", builder.weight(scales[..., None]), ids))
    shape = op("Concat", op("Shape", ids), builder.ints(table.columns), axis=0)
    return op("Reshape", blocks, shape)


def _in_rows(matrix: Matrix, rotation: Array) -> tuple[Array, Array]:
    """Returns the rotated matrix in 8 bits and transposed, and each row's scale."""
    values = np.empty((matrix.columns, matrix.rows), np.uint8)
    scales = np.empty(matrix.rows, np.float32)

    def convert(rows: slice, strip: Array) -> None:
        levels = (strip.reshape(-1, len(rotation)) @ rotation).reshape(strip.shape)
        scales[rows] = np.abs(levels).max(1) * np.float32(1 / 127)
        levels /= np.where(scales[rows] == 0, 1, scales[rows])[:, None]
        np.rint(levels, out=levels)
        # Signed weights would overflow on a CPU without VNNI. A load on one with it
        # makes them signed, which is faster and gives the same sums.
        levels += 128
        values[:, rows] = levels.astype(np.uint8).T

    matrix.for_each_strip(convert)
    return values, scales


def _in_blocks(matrix: Matrix, bits: int) -> tuple[Array, Array]:
    """Returns each row's blocks as MatMulNBits takes them, and each block's scale."""
    shape = (matrix.rows, -(-matrix.columns // BLOCK))
    values = np.empty((*shape, BLOCK * bits // 8), np.uint8)
    scales = np.empty(shape, np.float32)

    def convert(rows: slice, strip: Array) -> None:
        values[rows], scales[rows] = _strip_in_blocks(strip, bits)

    matrix.for_each_strip(convert)
    return values, scales


def _strip_in_blocks(rows: Array, bits: int) -> tuple[Array, Array]:
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)])
    blocks = padded.reshape(len(rows), -1, BLOCK)
    zero = 2 ** (bits - 1)
    # There is one more negative level than positive ones, so the extreme value gets it.
    low = blocks.min(2, keepdims=True)
    high = blocks.max(2, keepdims=True)
    extremes = np.where(-low > high, low, high)
    shares = blocks / np.where(extremes == 0, 1, extremes)
    # As in ggml, a weight's error counts by its square. Clipping a block's largest
    # weight harms a model more than its share of the plain error suggests.
    importance = shares * shares
    best_fits = np.full(extremes.shape, -1, np.float32)
    best_levels = np.zeros_like(blocks)
    scales = np.zeros_like(extremes)
    for extreme_level in _EXTREME_LEVELS[bits]:
        levels = np.rint(shares * extreme_level).clip(-zero, zero - 1)
        # Given the levels, this scale has the least weighted error. The fit is what it
        # takes off that error.
        weighted = importance * levels
        products = np.vecdot(blocks, weighted)[..., None]
        scale = products / np.maximum(np.vecdot(levels, weighted), 1)[..., None]
        fits = scale * products
        is_better = fits > best_fits
        np.copyto(best_fits, fits, where=is_better)
        np.copyto(best_levels, levels, where=is_better)
        np.copyto(scales, scale, where=is_better)
    values = (best_levels + zero).astype(np.uint8)
    if bits == 4:
        values = values[..., ::2] | values[..., 1::2] << 4
    return values, scales[..., 0]
