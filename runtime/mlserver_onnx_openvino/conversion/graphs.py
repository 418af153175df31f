"""Reads and writes a model with all its weights, and finds the layers that have some.

ONNX Runtime's optimiser and quantiser need the weights in memory.
"""

from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto

from ..graph.normalise import name_nodes

# protobuf cannot hold 2 GiB.
_MAX_SINGLE_FILE_BYTES = 1800 << 20


def read_graph(path: Path) -> onnx.ModelProto:
    model = onnx.load(path, format="protobuf")
    name_nodes(model.graph)
    return model


def write_graph(model: onnx.ModelProto, path: Path) -> None:
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    onnx.save(
        model,
        path,
        format="protobuf",
        save_as_external_data=size > _MAX_SINGLE_FILE_BYTES,
        location=f"{path.name}_data",
    )


def layers_of(model: onnx.ModelProto, kinds: tuple[str, ...]) -> list[NodeProto]:
    """Returns the nodes of these operators whose second operand is a weight in FP32."""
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
