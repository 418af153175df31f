"""Finds a language model's matrices, and replaces them with ones of 8 or 4 bits."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import GraphProto, NodeProto, TensorProto

from ..core.errors import LoadError
from ..core.tensors import Array
from ..graph import storage
from ..graph.builder import Builder
from ..graph.editing import remove_unused_nodes
from ..graph.external_data import WeightsFile, is_external, place_of, set_place
from ..graph.fused import TRANSPOSED_PRODUCT
from ..graph.index import Index
from ..graph.normalise import name_nodes
from ..graph.protos import (
    attribute,
    attributes,
    graphs,
    operand,
    opset_of,
    remove_unused_weights,
)
from .matrix import Matrix
from .products import BLOCK, look_up, multiply, multiply_by_blocks

_MOVING = ("Identity", "Reshape", "Cast")
_MIN_OPSET = 13


class _Product(NamedTuple):
    node: NodeProto
    # The weights of each column of the result.
    rows: Array


def quantise_file(
    source: Path,
    target: Path,
    bits: int,
    for_openvino: bool,
    on_progress: Callable[[float], None],
) -> None:
    """Writes a graph and its external data. It holds one matrix at a time in memory.

    `on_progress` gets the share that is done.
    """
    done = 0

    def on_read(size: int) -> None:
        nonlocal done
        done += size
        on_progress(min(done / stored.weight_bytes, 1))

    file = WeightsFile(target.with_name(f"{target.name}_data"))
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folder = Path(scratch)
        stored = storage.load(source, folder, copies_external=False)
        model = stored.model
        name_nodes(model.graph)
        before = {tensor.name for tensor in storage.initializers(model)}
        quantise_weights(model, bits, for_openvino, folder, file, on_read)
        for tensor in filter(is_external, storage.initializers(model)):
            if tensor.name in before:
                set_place(tensor, file.append(place_of(tensor).chunks(folder)))
    storage.save(model, target)


def quantise_weights(
    model: onnx.ModelProto,
    bits: int,
    for_openvino: bool = False,
    folder: Path = Path(),
    file: WeightsFile | None = None,
    on_read: Callable[[int], None] = lambda _: None,
) -> onnx.ModelProto:
    """Quantises the model's matrices in place, and returns the model.

    The embeddings and the logits' product keep 8 bits, as 4 bits harm those most. The
    model's external data is in `folder`, and the new weights go to `file`. `on_read`
    gets the bytes of each matrix that is done.
    """
    opset = opset_of(model)
    if opset < _MIN_OPSET:
        raise LoadError(f"its opset is older than {_MIN_OPSET}: export it again")
    builder = Builder(opset, "quantised/", file)
    index = Index(model.graph, folder)
    quantiser = _Quantiser(index, builder, bits, for_openvino, on_read)
    # A merged decoder has its products in the branches of an If. Editing a graph copies
    # the graphs that are nested in it, so those come first.
    for graph in reversed(list(graphs(model.graph))):
        quantiser.rewrite(graph)
        remove_unused_nodes(graph)
        remove_unused_weights(graph)
    if not builder.weights:
        raise LoadError("it has no matrices in FP32: give the export before quantising")
    builder.add_weights_to(model)
    return model


class _Quantiser:
    def __init__(
        self,
        index: Index,
        builder: Builder,
        bits: int,
        for_openvino: bool,
        on_read: Callable[[int], None],
    ) -> None:
        self._on_read = on_read
        self._index = index
        self._builder = builder
        self._bits = bits
        self._for_openvino = for_openvino
        self._vocabulary_size = 0

    def rewrite(self, graph: GraphProto) -> None:
        """Joins the products that share an input, so that it is quantised once.

        A matrix is only mapped, and leaves the memory when its group is done.
        """
        builder = self._builder
        groups = defaultdict[str, list[_Product]](list)
        for node in graph.node:
            if (rows := self._rows(node)) is not None:
                groups[node.input[0]].append(_Product(node, rows))
        products = {each.node.output[0] for group in groups.values() for each in group}
        builder.nodes = []
        for node in graph.node:
            if node.output[0] in products:
                if group := groups.pop(node.input[0], None):
                    self._multiply(node.input[0], group)
            elif (table := self._table(node)) is not None:
                self._vocabulary_size = len(table)
                embeddings = look_up(builder, node.input[1], Matrix(table))
                self._on_read(table.nbytes)
                builder.op("Identity", embeddings, outputs=node.output)
            else:
                builder.nodes.append(node)
        graph.ClearField("node")
        graph.node.extend(builder.nodes)

    def _multiply(self, x: str, group: list[_Product]) -> None:
        builder = self._builder
        matrix = Matrix(*(each.rows for each in group))
        bits = 8 if matrix.rows == self._vocabulary_size else self._bits
        # OpenVINO has only the product by blocks.
        product = multiply_by_blocks if self._for_openvino else multiply
        packed = product(builder, x, matrix, bits)
        self._on_read(sum(each.rows.nbytes for each in group))
        biases = [operand(node, 2) for node, _ in group]
        results = [
            builder.name() if bias else node.output[0]
            for (node, _), bias in zip(group, biases, strict=True)
        ]
        if len(group) > 1:
            widths = builder.ints(*(len(each.rows) for each in group))
            builder.op("Split", packed, widths, outputs=results, axis=-1)
        else:
            builder.nodes[-1].output[:] = results
        for (node, _), result, bias in zip(group, results, biases, strict=True):
            if bias:
                builder.op("Add", result, bias, outputs=node.output)

    def _rows(self, node: NodeProto) -> Array | None:
        if node.op_type not in ("MatMul", "Gemm", TRANSPOSED_PRODUCT):
            return None
        options = attributes(node)
        is_transposed = options.pop("transB", 0)
        matrix = self._matrix(node.input[1])
        is_plain = options.items() <= {"alpha": 1.0, "beta": 1.0, "transA": 0}.items()
        if matrix is None or not is_plain:
            return None
        return matrix if is_transposed else matrix.T

    def _table(self, node: NodeProto) -> Array | None:
        """Returns the embeddings, if the node looks the tokens up in them."""
        if node.op_type != "Gather" or attribute(node, "axis", 0) != 0:
            return None
        ids = node.input[1]
        while (source := self._index.producers.get(ids)) and source.op_type in _MOVING:
            ids = source.input[0]
        table = self._matrix(node.input[0]) if ids.endswith("input_ids") else None
        return None if table is None or table.shape[1] % BLOCK else table

    def _matrix(self, name: str) -> Array | None:
        if tensor := self._index.constants.get(name):
            is_matrix = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2
            return self._index.constant(name) if is_matrix else None
        node = self._index.producers.get(name)
        if node is None or node.op_type not in ("Identity", "Transpose"):
            return None
        matrix = self._matrix(node.input[0])
        return (
            matrix.T if matrix is not None and node.op_type == "Transpose" else matrix
        )
