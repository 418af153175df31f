"""Stores a language model's weights in 8 or 4 bits, with a scale for each small block.

The products quantise their activations in the same blocks, token by token. So no
sequence affects another, and the model still batches at any lengths.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..core.errors import LoadError
from ..core.tensors import Array

# Large blocks prefill a third faster. Small ones are for where errors matter most: the
# embeddings, the logits, and weights of 4 bits.
_BLOCK, _LARGE_BLOCK = 32, 64
# With this `accuracy_level`, a product is computed in 8-bit integers.
_IN_INTEGERS = 4
_DOMAIN = "com.microsoft"
_MOVING = ("Identity", "Reshape", "Cast")


def quantise_weights(model: onnx.ModelProto, bits: int) -> onnx.ModelProto:
    """The embeddings and the logits' product keep 8 bits, as 4 harm those most."""
    quantiser = _Quantiser(list(_graphs(model.graph)), bits)
    for graph in _graphs(model.graph):
        nodes = [new for node in graph.node for new in quantiser.replace(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)
    if not quantiser.added:
        raise LoadError("it has no matrices in FP32: give the export before quantising")
    _drop_unused(list(_graphs(model.graph)))
    model.graph.initializer.extend(quantiser.added)
    if all(opset.domain != _DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return model


class _Quantiser:
    def __init__(self, graphs: list[GraphProto], bits: int) -> None:
        self._bits, self.added = bits, list[TensorProto]()
        self._matrices = {
            tensor.name: tensor
            for graph in graphs
            for tensor in graph.initializer
            if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2
        }
        self._producers = {n.output[0]: n for graph in graphs for n in graph.node}
        # The embeddings, each with the names of its values and its scales.
        self._tables: list[tuple[Array, list[str]]] = []

    def replace(self, node: NodeProto) -> list[NodeProto]:
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Gather" and not given.get("axis"):
            table = self._matrix(node.input[0])
            if table is not None and table.shape[1] % _BLOCK == 0:
                return self._look_up(node, table) if self._is_ids(node) else [node]
        is_turned = given.pop("transB", 0)
        is_plain = given.items() <= {"alpha": 1.0, "beta": 1.0, "transA": 0}.items()
        is_product = node.op_type in ("MatMul", "Gemm") and is_plain
        if is_product and (matrix := self._matrix(node.input[1])) is not None:
            return self._product(node, matrix if is_turned else matrix.T)
        return [node]

    def _matrix(self, name: str) -> Array | None:
        if name in self._matrices:
            return numpy_helper.to_array(self._matrices[name])
        node = self._producers.get(name)
        if node is None or node.op_type not in ("Identity", "Transpose"):
            return None
        matrix = self._matrix(node.input[0])
        return (
            matrix.T if matrix is not None and node.op_type == "Transpose" else matrix
        )

    def _is_ids(self, node: NodeProto) -> bool:
        name = node.input[1]
        while (source := self._producers.get(name)) and source.op_type in _MOVING:
            name = source.input[0]
        return bool(name.endswith("input_ids"))

    def _product(self, node: NodeProto, rows: Array) -> list[NodeProto]:
        """`rows` has the weights of each column of the result."""
        is_head = any(len(rows) == len(table) for table, _ in self._tables)
        bits, result = 8 if is_head else self._bits, node.output[0]
        block = _BLOCK if is_head or bits == 4 else _LARGE_BLOCK
        stored = self._tied(rows) or self._store(rows, bits, block)
        form = {"N": len(rows), "K": rows.shape[1], "bits": bits, "block_size": block}
        biases = [name for name in node.input[2:] if name]
        product = helper.make_node(
            "MatMulNBits",
            [node.input[0], *stored],
            [f"{result}/product" if biases else result],
            node.name,
            domain=_DOMAIN,
            accuracy_level=_IN_INTEGERS,
            **form,
        )
        sums = (helper.make_node("Add", [*product.output, b], [result]) for b in biases)
        return [product, *sums]

    def _look_up(self, node: NodeProto, table: Array) -> list[NodeProto]:
        if not (stored := self._tied(table)):
            self._tables.append((table, stored := self._store(table, 8, _BLOCK)))
        nodes: list[NodeProto] = []

        def op(op_type: str, *inputs: str, **attributes: Any) -> str:
            name = f"{node.output[0]}/{len(nodes)}"
            nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
            return name

        def constant(value: Array) -> str:
            return op("Constant", value=numpy_helper.from_array(value))

        values, scales = (op("Gather", name, node.input[1]) for name in stored)
        floats = op("Cast", values, to=TensorProto.FLOAT)
        centred = op("Sub", floats, constant(np.array(128, np.float32)))
        ids = op("Shape", node.input[1])
        shapes = ([-1, 1], [table.shape[1]])
        blocks, flat = (
            op("Concat", ids, constant(np.array(s)), axis=0) for s in shapes
        )
        op("Reshape", op("Mul", centred, op("Reshape", scales, blocks)), flat)
        nodes[-1].output[0] = node.output[0]
        return nodes

    def _tied(self, rows: Array) -> list[str] | None:
        same = (names for table, names in self._tables if np.array_equal(table, rows))
        return next(same, None)

    def _store(self, rows: Array, bits: int, block: int) -> list[str]:
        names = [f"quantised/{len(self.added)}/{part}" for part in ("values", "scales")]
        self.added += map(numpy_helper.from_array, _quantised(rows, bits, block), names)
        return names


def _quantised(rows: Array, bits: int, block: int) -> tuple[Array, Array]:
    """The blocks of each row as MatMulNBits takes them, and a scale for each block."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % block)])
    blocks, zero = padded.reshape(len(rows), -1, block), 2 ** (bits - 1)
    # There is one more negative level than positive ones, so the extreme value gets it.
    low, high = blocks.min(2, keepdims=True), blocks.max(2, keepdims=True)
    scales = np.where(-low > high, low, high) / np.float32(-zero)
    levels = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-zero, zero - 1)
    # Given the levels, this scale has the least squared error.
    squares = np.maximum((levels * levels).sum(2), 1)
    values = (levels + zero).astype(np.uint8)
    if bits == 4:
        values = values[..., ::2] | values[..., 1::2] << 4
    return values, ((blocks * levels).sum(2) / squares).astype(np.float32)


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """A merged decoder has its products in the branches of an If. Those come first."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
    yield graph


def _drop_unused(graphs: list[GraphProto]) -> None:
    read = {value.name for graph in graphs for value in graph.output}
    for graph in graphs:
        for index in reversed(range(len(graph.node))):
            if read.isdisjoint(graph.node[index].output):
                del graph.node[index]
            else:
                read.update(graph.node[index].input)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]
