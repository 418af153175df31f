"""Puts weights into the order in which our products read them.

The columns are split into panels of 32. With quantised weights, a panel's rows are
split into steps of 4. A step has the 4 weights of its first column, then those of its
second, and so on. With 4 bits, its first 16 columns are in the bytes' low halves, and
the others in their high halves.
A block has 64 rows with 8 bits, and 32 with 4. The panels and the blocks are padded to
their full size.
"""

from typing import NamedTuple

import numpy as np

from ..core.tensors import Array

NIBBLE_BLOCK = 32
_BYTE_BLOCK = 64
_PANEL = 32
_STEP = 4


class PackedWeights(NamedTuple):
    """The product's inputs after `x`."""

    weights: Array
    block_scales: Array
    column_scales: Array


_FILTER_PANEL = 8


def pack_bytes(levels: Array, scales: Array) -> PackedWeights:
    """`levels` is [depth, columns], with 128 for zero. Each column has one scale."""
    depth, columns = levels.shape
    blocks = -(-depth // _BYTE_BLOCK)
    panels = -(-columns // _PANEL)
    packed = np.empty((panels, blocks, _BYTE_BLOCK // _STEP, _PANEL), np.uint32)
    for block in range(blocks):
        rows = _padded(
            levels[block * _BYTE_BLOCK :][:_BYTE_BLOCK], _BYTE_BLOCK, panels * _PANEL
        )
        words = rows[0::_STEP].astype(np.uint32)
        for row in range(1, _STEP):
            words |= np.left_shift(rows[row::_STEP], 8 * row, dtype=np.uint32)
        packed[:, block] = words.reshape(-1, panels, _PANEL).swapaxes(0, 1)
    weights = packed.view(np.uint8).reshape(panels, blocks, -1)
    return PackedWeights(weights, np.zeros(0, np.float16), np.array(scales))


def pack_nibbles(levels: Array, scales: Array) -> PackedWeights:
    """Takes the weights of a MatMulNBits.

    `levels` is [columns, blocks, 16], with two in each byte and 8 for zero. `scales` is
    [columns, blocks].
    """
    columns, blocks = scales.shape
    panels = -(-columns // _PANEL)
    steps = np.ascontiguousarray(levels).view(np.uint16).reshape(columns, -1)
    packed = np.empty((panels, steps.shape[1], _PANEL // 2), np.uint32)
    for panel in range(panels):
        part = _padded(steps[panel * _PANEL :][:_PANEL], _PANEL, steps.shape[1])
        # This gives each of a step's 4 levels a byte of its own.
        words: Array = part.astype(np.uint32)
        words = (words | words << 8) & 0x00FF00FF
        words = (words | words << 4) & 0x0F0F0F0F
        packed[panel] = (words[: _PANEL // 2] | words[_PANEL // 2 :] << 4).T
    # As shares of their column's largest, the scales fit FP16 whatever their size.
    column_scales = np.abs(scales).max(1)
    shares = scales / np.where(column_scales == 0, 1, column_scales)[:, None]
    shares = _padded(shares, panels * _PANEL, blocks).reshape(panels, _PANEL, blocks)
    return PackedWeights(
        packed.view(np.uint8).reshape(panels, blocks, -1),
        shares.swapaxes(1, 2).astype(np.float16, order="C"),
        column_scales,
    )


def pack_halves(matrix: Array) -> Array | None:
    """`matrix` is [depth, columns]. Returns None if FP16 would change any value."""
    depth, columns = matrix.shape
    packed = np.empty((-(-columns // _PANEL), depth, _PANEL), np.float16)
    for index, panel in enumerate(packed):
        values = _padded(matrix[:, index * _PANEL :][:, :_PANEL], depth, _PANEL)
        with np.errstate(over="ignore"):
            panel[:] = values
        if not np.array_equal(panel, values):
            return None
    return packed


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    if matrix.shape == (rows, columns):
        return np.asarray(matrix)
    return np.pad(matrix, [(0, rows - len(matrix)), (0, columns - matrix.shape[1])])


def pack_filters(filters: Array) -> Array:
    """Turns a convolution's [rows, channels, taps] into the panels of `Conv1d`."""
    rows, channels, taps = filters.shape
    padded = np.pad(filters, ((0, -rows % _FILTER_PANEL), (0, 0), (0, 0)))
    panels = padded.reshape(-1, _FILTER_PANEL, channels, taps)
    return np.ascontiguousarray(panels.transpose(0, 2, 3, 1))
