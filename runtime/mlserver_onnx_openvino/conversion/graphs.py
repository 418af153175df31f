"""Reads and writes a whole ONNX model, and finds the layers that have weights."""

from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto

# protobuf cannot hold 2 GiB.
_LARGEST_SINGLE_FILE = 1800 << 20


def read_graph(path: Path) -> onnx.ModelProto:
    """Each node gets a name of its own, which is the same at every reading."""
    model = onnx.load(path, format="protobuf")
    taken = {""}
    for number, node in enumerate(model.graph.node):
        if node.name in taken:
            node.name = f"{node.op_type}_at_{number}"
        taken.add(node.name)
    return model


def write_graph(model: onnx.ModelProto, path: Path) -> None:
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    onnx.save(
        model,
        path,
        format="protobuf",
        save_as_external_data=size > _LARGEST_SINGLE_FILE,
        location=f"{path.name}_data",
    )


def layers_of(model: onnx.ModelProto, kinds: tuple[str, ...]) -> list[NodeProto]:
    """The nodes of these operators whose second operand is a weight in FP32."""
    weights = {
        t.name for t in model.graph.initializer if t.data_type == TensorProto.FLOAT
    }
    return [
        node
        for node in model.graph.node
        if node.op_type in kinds
        and node.input[1] in weights
        and node.input[0] not in weights
    ]
