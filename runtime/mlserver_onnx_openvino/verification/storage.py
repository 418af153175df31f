"""Reading a model file, and moving its weights into one file of the workspace."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import helper

from ..core.errors import LoadError
from ..core.files import refuse_placeholder
from ..engine.sessions import CANARY
from .graph import WIDE_INTEGERS, graphs

_WEIGHTS_FILE = "weights.bin"
# Smaller tensors stay in the graph, where shape inference can read them.
_SMALLEST_MOVED = 64 * 1024
_ALIGNMENT = 4096


def load(path: Path, folder: Path) -> tuple[onnx.ModelProto, int]:
    """The model without its weights, and their size."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise LoadError(
            f"{path} is corrupt, cut short or not an ONNX model: "
            "copy or export it again"
        )
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    with (folder / _WEIGHTS_FILE).open("wb") as weights:
        for tensor, movable in _tensors(model):
            external = tensor.data_location == onnx.TensorProto.EXTERNAL
            data = _read_external(tensor, path.parent) if external else tensor.raw_data
            # The guards read integer constants.
            if (
                movable
                and len(data) >= _SMALLEST_MOVED
                and tensor.data_type not in WIDE_INTEGERS
            ):
                _move(tensor, data, weights)
            elif external:
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
                tensor.raw_data = data
        moved = weights.tell()
    # Parsing afresh lets go of the memory that held the weights.
    slim = model.SerializeToString()
    return onnx.load_from_string(slim), moved + len(slim)


def save(model: onnx.ModelProto, path: Path) -> None:
    path.write_bytes(model.SerializeToString())


def save_canary(folder: Path) -> None:
    a, b, total = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None])
        for name in ("a", "b", "total")
    )
    add = helper.make_node("Add", ["a", "b"], ["total"])
    graph = helper.make_graph([add], "canary", [a, b], [total])
    opsets = [helper.make_opsetid("", 13)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=7), folder / CANARY)


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    for graph in graphs(model.graph):
        for tensor in graph.initializer:
            yield tensor, True
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t, False


def _read_external(tensor: onnx.TensorProto, folder: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if location.is_absolute() or ".." in location.parts:
        raise LoadError(
            f"external data {str(location)!r} lies outside the model's folder"
        )
    path, length = folder / location, int(entries.get("length", -1))
    if not path.is_file():
        raise LoadError(
            f"external data {path} does not exist: copy it beside the model"
        )
    refuse_placeholder(path)
    with path.open("rb") as stream:
        stream.seek(int(entries.get("offset", 0)))
        data = stream.read(length)
    if len(data) < length:
        raise LoadError(f"external data {path} is cut short: copy it again")
    return data


def _move(tensor: onnx.TensorProto, data: bytes, weights: BinaryIO) -> None:
    weights.write(bytes(-weights.tell() % _ALIGNMENT))
    entries = {"location": _WEIGHTS_FILE, "offset": weights.tell(), "length": len(data)}
    weights.write(data)
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
