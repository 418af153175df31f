"""Finds a language model's matrices, and replaces them with ones of 8 or 4 bits."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..core.errors import LoadError
from ..core.tensors import Array
from .products import BLOCK, DOMAIN, Writer

_MOVING = ("Identity", "Reshape", "Cast")
_OLDEST_OPSET = 13


class _Product(NamedTuple):
    node: NodeProto
    # The weights of each column of the result.
    rows: Array


def quantise_weights(
    model: onnx.ModelProto, bits: int, for_openvino: bool = False
) -> onnx.ModelProto:
    """The embeddings and the logits' product keep 8 bits, as 4 harm those most."""
    opset = max(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
    if opset < _OLDEST_OPSET:
        raise LoadError(f"its opset is older than {_OLDEST_OPSET}: export it again")
    writer = Writer(opset)
    quantiser = _Quantiser(list(_graphs(model.graph)), writer, bits, for_openvino)
    for graph in _graphs(model.graph):
        quantiser.rewrite(graph)
    if not writer.weights:
        raise LoadError("it has no matrices in FP32: give the export before quantising")
    _drop_unused(list(_graphs(model.graph)))
    model.graph.initializer.extend(writer.weights)
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


class _Quantiser:
    def __init__(
        self, graphs: list[GraphProto], writer: Writer, bits: int, for_openvino: bool
    ) -> None:
        self._writer = writer
        self._bits = bits
        self._for_openvino = for_openvino
        self._matrices = {
            tensor.name: tensor
            for graph in graphs
            for tensor in graph.initializer
            if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2
        }
        self._producers = {n.output[0]: n for graph in graphs for n in graph.node}
        self._vocabulary = 0

    def rewrite(self, graph: GraphProto) -> None:
        """Products that share an input become one, so that it is quantised once."""
        writer = self._writer
        groups = defaultdict[str, list[_Product]](list)
        for node in graph.node:
            if (rows := self._rows(node)) is not None:
                groups[node.input[0]].append(_Product(node, rows))
        products = {each.node.output[0] for group in groups.values() for each in group}
        writer.nodes = []
        for node in graph.node:
            if node.output[0] in products:
                if group := groups.pop(node.input[0], None):
                    self._multiply(node.input[0], group)
            elif (table := self._table(node)) is not None:
                self._vocabulary = len(table)
                found = writer.look_up(node.input[1], table)
                writer.op("Identity", found, outputs=node.output)
            else:
                writer.nodes.append(node)
        graph.ClearField("node")
        graph.node.extend(writer.nodes)

    def _multiply(self, x: str, group: list[_Product]) -> None:
        writer = self._writer
        rows = np.concatenate([each.rows for each in group])
        bits = 8 if len(rows) == self._vocabulary else self._bits
        # OpenVINO has only the product by blocks.
        if bits == 8 and not self._for_openvino:
            packed = writer.by_rows(x, rows)
        else:
            packed = writer.by_blocks(x, rows, bits)
        biases = [next(filter(None, node.input[2:]), None) for node, _ in group]
        results = [
            node.output[0] + "/product" * bool(bias)
            for (node, _), bias in zip(group, biases, strict=True)
        ]
        if len(group) > 1:
            widths = [len(each.rows) for each in group]
            writer.op("Split", packed, widths, outputs=results, axis=-1)
        else:
            writer.nodes[-1].output[:] = results
        for (node, _), result, bias in zip(group, results, biases, strict=True):
            if bias:
                writer.op("Add", result, bias, outputs=node.output)

    def _rows(self, node: NodeProto) -> Array | None:
        if node.op_type not in ("MatMul", "Gemm"):
            return None
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        is_turned = given.pop("transB", 0)
        matrix = self._matrix(node.input[1])
        is_plain = given.items() <= {"alpha": 1.0, "beta": 1.0, "transA": 0}.items()
        if matrix is None or not is_plain:
            return None
        return matrix if is_turned else matrix.T

    def _table(self, node: NodeProto) -> Array | None:
        """The embeddings, if the node looks the tokens up in them."""
        if node.op_type != "Gather" or any(given.i for given in node.attribute):
            return None
        ids = node.input[1]
        while (source := self._producers.get(ids)) and source.op_type in _MOVING:
            ids = source.input[0]
        table = self._matrix(node.input[0]) if ids.endswith("input_ids") else None
        return None if table is None or table.shape[1] % BLOCK else table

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
