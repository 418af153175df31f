"""Reads a model file, and moves its weights into one file of the workspace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ..config.files import refuse_placeholder
from ..core.errors import LoadError
from ..core.paths import refuse_outside_link, within
from ..core.tensors import Array
from ..engine.sessions import CANARY
from .external_data import (
    MIN_EXTERNAL_BYTES,
    Place,
    WeightsFile,
    bits_of_each,
    bytes_of,
    is_external,
    keep_only,
    place_of,
    set_place,
)
from .operators import WIDE_INTEGERS
from .protos import graphs, remove_unused_weights

_WEIGHTS_FILE = "weights.bin"
# Edits of a graph write their new weights to this file of the workspace.
ADDED_FILE = f"added-{_WEIGHTS_FILE}"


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
    tensors = (*initializers(model), *_fixed_tensors(model))
    names = {place_of(tensor).location for tensor in tensors if is_external(tensor)}
    return [path, *(path.parent / name for name in sorted(filter(None, names)))]


def initializers(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Yields the dense initializers of all of a model's graphs."""
    for graph in graphs(model.graph):
        yield from graph.initializer


def load(
    path: Path, folder: Path, prefix: str = "", copies_external: bool = True
) -> StoredModel:
    """Reads a model, and moves its large weights to `folder`.

    `prefix` keeps them apart from the weights of other models in that folder. Without
    `copies_external`, external data is left where it is, under its absolute path. Only
    `values_of` can then read it.
    """
    model = read(path)
    weights_path = folder / (prefix + _WEIGHTS_FILE)
    weights_path.unlink(missing_ok=True)
    weights = WeightsFile(weights_path)
    external_files = set[str]()
    # Tensors that are views of the same bytes stay so.
    copies: dict[Place, Place] = {}

    def source_of(tensor: TensorProto) -> Place:
        external_files.add(place_of(tensor).location)
        return _checked_place(tensor, path)

    def bring_in(tensor: TensorProto) -> None:
        if is_external(tensor):
            tensor.raw_data = b"".join(source_of(tensor).chunks(Path()))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def move(tensor: TensorProto) -> Place:
        if not is_external(tensor):
            return weights.append([tensor.raw_data])
        source = source_of(tensor)
        if not copies_external:
            return source
        if source not in copies:
            copies[source] = weights.append(source.chunks(Path()))
        return copies[source]

    for tensor in _fixed_tensors(model):
        bring_in(tensor)
    places = set[Place]()
    for graph in graphs(model.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for tensor in graph.initializer:
            if _stays_in_graph(tensor):
                bring_in(tensor)
            else:
                places.add(place := move(tensor))
                set_place(tensor, place)
    # Parsing afresh lets go of the memory that held the weights.
    slim = model.SerializeToString()
    size = sum(place.length for place in places) + len(slim)
    return StoredModel(onnx.load_from_string(slim), size, frozenset(external_files))


def values_of(tensor: TensorProto, folder: Path) -> Array | None:
    """Returns the values of a loaded model's tensor, or None if they are sub-byte."""
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    if bits_of_each(tensor) % 8:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    location, offset, _ = place_of(tensor)
    return np.memmap(folder / location, dtype, "r", offset, tuple(tensor.dims))


def compact(paths: Sequence[Path], folder: Path) -> None:
    """Leaves only these graphs in the folder, and only the weights that they use."""
    models = {path: onnx.load_from_string(path.read_bytes()) for path in paths}
    tensors_by_file = defaultdict[Path, list[TensorProto]](list)
    for model in models.values():
        remove_unused_weights(model.graph)
        for tensor in filter(is_external, initializers(model)):
            tensors_by_file[folder / place_of(tensor).location].append(tensor)
    for file, tensors in tensors_by_file.items():
        moved = keep_only(file, set(map(place_of, tensors)))
        for tensor in tensors:
            set_place(tensor, moved[place_of(tensor)])
    for path, model in models.items():
        save(model, path)
    for path in [*folder.glob("*.onnx"), *folder.glob(f"*{_WEIGHTS_FILE}")]:
        if path not in (*paths, *tensors_by_file, folder / CANARY):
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


def _stays_in_graph(tensor: TensorProto) -> bool:
    # Shape inference reads integer constants.
    if tensor.data_type in WIDE_INTEGERS:
        return True
    size = place_of(tensor).length if is_external(tensor) else len(tensor.raw_data)
    return size < MIN_EXTERNAL_BYTES


def _checked_place(tensor: TensorProto, graph: Path) -> Place:
    """Returns where a user's external tensor lies, with the whole path of its file."""
    place = place_of(tensor)
    path = within(graph.parent, place.location, "external data")
    refuse_outside_link(path, [graph.parent], graph)
    if not path.is_file():
        raise LoadError(
            f"external data {path} does not exist: copy it beside the model"
        )
    refuse_placeholder(path)
    available = min(path.stat().st_size - place.offset, place.length)
    if available < max(place.length, bytes_of(tensor)):
        raise LoadError(f"external data {path} is cut short: copy it again")
    return place._replace(location=str(path.absolute()))
