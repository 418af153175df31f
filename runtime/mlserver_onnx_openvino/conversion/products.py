"""Writes the nodes of a quantised matrix product, or of a look-up in a quantised table.

Activations are quantised token by token. So no sequence affects another, and the model
still batches at any lengths.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..core.tensors import Array

DOMAIN = "com.microsoft"
BLOCK = 32
_ROTATED = 64
# With this `accuracy_level`, MatMulNBits computes in 8-bit integers.
_IN_INTEGERS = 4


class Writer:
    """Collects new nodes and weights. An operand that is no name becomes a weight."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._count = 0
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def op(
        self, op_type: str, *operands: Any, outputs: Sequence[str] = (), **given: Any
    ) -> str:
        inputs = [x if isinstance(x, str) else self._store(x) for x in operands]
        outputs = outputs or [self._name()]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **given))
        return outputs[0]

    def by_rows(self, x: str, rows: Array) -> str:
        """In 8 bits, with one scale for each token and one for each of `rows`.

        That is the fastest product, but a few activations are far larger than the rest.
        Rotating both sides by a Hadamard matrix spreads those out, and leaves the
        result as it is.
        """
        op = self.op
        size = math.gcd(rows.shape[1], _ROTATED)
        signs = np.bitwise_count(np.bitwise_and.outer(*[np.arange(size)] * 2)) % 2
        rotation = (np.where(signs, -1, 1) / math.sqrt(size)).astype(np.float32)
        rows = (rows.reshape(-1, size) @ rotation).reshape(rows.shape)
        rotated = op("MatMul", op("Reshape", x, [-1, size]), rotation)
        x = op("Reshape", rotated, op("Shape", x))
        axes: Any = ([[-1]], {}) if self._opset >= 18 else ([], {"axes": [-1]})
        largest = op("ReduceMax", op("Abs", x), *axes[0], **axes[1])
        step = np.float32(1 / 127)
        zero = np.uint8(128)
        # A row of zeros becomes NaN here, and zeros again through the last factor.
        levels = op("QuantizeLinear", op("Div", x, largest), step, zero)
        scales = np.abs(rows).max(1) * step
        values = np.rint(rows / np.where(scales == 0, 1, scales)[:, None]) + 128
        # Signed weights would overflow on a CPU without VNNI. A load on one with it
        # makes them signed, which is faster and gives the same sums.
        operands = levels, values.astype(np.uint8).T, step, scales, zero, zero
        return op("Mul", op("MatMulIntegerToFloat", *operands, domain=DOMAIN), largest)

    def by_blocks(self, x: str, rows: Array, bits: int) -> str:
        return self.op(
            "MatMulNBits",
            x,
            *_in_blocks(rows, bits),
            domain=DOMAIN,
            N=len(rows),
            K=rows.shape[1],
            bits=bits,
            block_size=BLOCK,
            accuracy_level=_IN_INTEGERS,
        )

    def look_up(self, ids: str, table: Array) -> str:
        op = self.op
        (values, scales) = _in_blocks(table, 8)
        floats = op("Cast", op("Gather", values, ids), to=TensorProto.FLOAT)
        centred = op("Sub", floats, np.float32(128))
        blocks = op("Mul", centred, op("Gather", scales[..., None], ids))
        shape = op("Concat", op("Shape", ids), [table.shape[1]], axis=0)
        return op("Reshape", blocks, shape)

    def _store(self, value: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value), self._name()))
        return str(self.weights[-1].name)

    def _name(self) -> str:
        self._count += 1
        return f"quantised/{self._count}"


def _in_blocks(rows: Array, bits: int) -> tuple[Array, Array]:
    """The blocks of each row as MatMulNBits takes them, and a scale for each block."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)])
    blocks = padded.reshape(len(rows), -1, BLOCK)
    zero = 2 ** (bits - 1)
    # There is one more negative level than positive ones, so the extreme value gets it.
    low = blocks.min(2, keepdims=True)
    high = blocks.max(2, keepdims=True)
    scales = np.where(-low > high, low, high) / np.float32(-zero)
    levels = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-zero, zero - 1)
    # Given the levels, this scale has the least squared error.
    squares = np.maximum((levels * levels).sum(2), 1)
    values = (levels + zero).astype(np.uint8)
    if bits == 4:
        values = values[..., ::2] | values[..., 1::2] << 4
    return values, ((blocks * levels).sum(2) / squares).astype(np.float32)
