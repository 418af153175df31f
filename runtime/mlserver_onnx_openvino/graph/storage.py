"""Reads a model file, and moves its weights into one file of the workspace."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ..config.files import refuse_placeholder
from ..core.errors import LoadError
from ..core.paths import refuse_outside_link, within
from ..core.tensors import Array
from ..engine.sessions import CANARY
from .operators import WIDE_INTEGERS
from .protos import assign, graphs, remove_unused_weights

_WEIGHTS_FILE = "weights.bin"
_ADDED_FILE = "added-weights.bin"
_COMPACT_FILE = "used.bin"
# Smaller tensors stay in the graph, where shape inference can read them.
_MIN_EXTERNAL_BYTES = 64 * 1024
_ALIGNMENT = 4096


@dataclass(frozen=True)
class StoredModel:
    # The model lacks its large weights, which are in the workspace.
    model: onnx.ModelProto
    weight_bytes: int
    # These are the files that the original refers to, relative to its folder.
    external_files: frozenset[str]


def read(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise LoadError(
            f"{path} is corrupt, cut short or not an ONNX model: "
            "copy or export it again"
        )
    return model


def files_of(path: Path) -> list[Path]:
    """Returns a model's own file, and then those of its external data."""
    model = read(path)
    dense = (tensor for graph in graphs(model.graph) for tensor in graph.initializer)
    names = {_entries(t).get("location") for t in (*dense, *_fixed_tensors(model))}
    return [path, *(path.parent / name for name in sorted(filter(None, names)))]


def load(path: Path, folder: Path, prefix: str = "") -> StoredModel:
    """Reads a model, and moves its large weights to `folder`.

    `prefix` keeps them apart from the weights of other models in that folder.
    """
    model = read(path)
    external_files = set[str]()

    def data_of(tensor: TensorProto) -> bytes:
        if tensor.data_location != TensorProto.EXTERNAL:
            return tensor.raw_data
        external_files.add(_entries(tensor).get("location", ""))
        return _read_external(tensor, path)

    def bring_in(tensor: TensorProto, data: bytes) -> None:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = data

    for tensor in _fixed_tensors(model):
        bring_in(tensor, data_of(tensor))
    with (folder / (prefix + _WEIGHTS_FILE)).open("wb") as weights:
        for graph in graphs(model.graph):
            graph.initializer.extend(map(_dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
            for tensor in graph.initializer:
                data = data_of(tensor)
                # Shape inference reads integer constants.
                if len(data) < _MIN_EXTERNAL_BYTES or tensor.data_type in WIDE_INTEGERS:
                    bring_in(tensor, data)
                else:
                    _move(tensor, data, weights)
        moved = weights.tell()
    # Parsing afresh lets go of the memory that held the weights.
    slim = model.SerializeToString()
    return StoredModel(
        onnx.load_from_string(slim), moved + len(slim), frozenset(external_files)
    )


def values_of(tensor: TensorProto, folder: Path) -> Array | None:
    """Returns the values of a loaded model's tensor, or None if they are sub-byte."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    if _bits_of_each(tensor) % 8:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    entries = _entries(tensor)
    path = folder / entries["location"]
    offset = int(entries["offset"])
    return np.memmap(path, dtype, "r", offset, tuple(tensor.dims))


def add(values: Array, name: str, folder: Path) -> TensorProto:
    """Returns a new initializer. Large values are written to the folder."""
    if values.nbytes < _MIN_EXTERNAL_BYTES:
        return numpy_helper.from_array(values, name)
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=values.shape)
    with (folder / _ADDED_FILE).open("ab") as weights:
        _move(tensor, np.ascontiguousarray(values).data.cast("B"), weights)
    return tensor


def compact(paths: Sequence[Path], folder: Path) -> None:
    """Leaves only these graphs in the folder, and one file with their weights."""
    stored: dict[tuple[str, ...], TensorProto] = {}
    with (folder / _COMPACT_FILE).open("wb") as weights:
        for path in paths:
            model = onnx.load_from_string(path.read_bytes())
            remove_unused_weights(model.graph)
            for tensor in (t for g in graphs(model.graph) for t in g.initializer):
                if not (entries := _entries(tensor)):
                    continue
                key = tuple(entries.values())
                if key in stored:
                    assign(tensor.external_data, stored[key].external_data)
                    continue
                with (folder / entries["location"]).open("rb") as source:
                    source.seek(int(entries["offset"]))
                    _move(tensor, source.read(int(entries["length"])), weights)
                stored[key] = tensor
            save(model, path)
    for path in [*folder.glob("*.onnx"), *folder.glob(f"*{_WEIGHTS_FILE}")]:
        if path not in (*paths, folder / CANARY):
            path.unlink()


def save(model: onnx.ModelProto, path: Path) -> None:
    path.write_bytes(model.SerializeToString())


def save_canary(folder: Path) -> None:
    a, b, total = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])
        for name in ("a", "b", "total")
    )
    add = helper.make_node("Add", ["a", "b"], ["total"])
    graph = helper.make_graph([add], "canary", [a, b], [total])
    opsets = [helper.make_opsetid("", 13)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=7), folder / CANARY)


def _fixed_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Yields the tensors that stay in the graph's file: all but dense initializers."""
    attributes = []
    for function in model.functions:
        attributes += function.attribute_proto
        attributes += (a for node in function.node for a in node.attribute)
    in_functions = [g for a in attributes if a.HasField("g") for g in graphs(a.g)]
    sparse = []
    for graph in [*graphs(model.graph), *in_functions]:
        attributes += (a for node in graph.node for a in node.attribute)
        sparse += graph.sparse_initializer
    for graph in in_functions:
        yield from graph.initializer
    for attribute in attributes:
        yield attribute.t
        sparse.append(attribute.sparse_tensor)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _dense(sparse: onnx.SparseTensorProto) -> TensorProto:
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.full(sparse.dims, "" if values.dtype.hasobject else 0, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _bits_of_each(tensor: TensorProto) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    for bits in (2, 4):
        if name in (f"INT{bits}", f"UINT{bits}") or name.startswith(f"FLOAT{bits}E"):
            return bits
    return 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _read_external(tensor: TensorProto, graph: Path) -> bytes:
    entries = _entries(tensor)
    path = within(graph.parent, entries.get("location", ""), "external data")
    refuse_outside_link(path, [graph.parent], graph)
    if not path.is_file():
        raise LoadError(
            f"external data {path} does not exist: copy it beside the model"
        )
    refuse_placeholder(path)
    # The length is optional, and other tensors may follow in the same file.
    needed = -(-math.prod(tensor.dims) * _bits_of_each(tensor) // 8)
    length = int(entries.get("length", 0)) or needed
    with path.open("rb") as stream:
        stream.seek(int(entries.get("offset", 0)))
        data = stream.read(length)
    if len(data) < max(length, needed):
        raise LoadError(f"external data {path} is cut short: copy it again")
    return data


def _move(tensor: TensorProto, data: bytes | memoryview, weights: BinaryIO) -> None:
    weights.write(bytes(-weights.tell() % _ALIGNMENT))
    location = Path(weights.name).name
    entries = {"location": location, "offset": weights.tell(), "length": len(data)}
    weights.write(data)
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
