"""Makes 8-bit weights signed. With VNNI, those give the same sums twice as fast."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from ....core.resources import has_vnni
from ....graph.external_data import Place, is_external, place_of
from ....graph.index import Index
from ....graph.protos import operand
from .projections import INTEGER_PRODUCT

# These are slots among the inputs of the product.
_WEIGHTS = 1
_ZERO_POINT = 5
_MIDDLE = 128


def sign_weights(models: Iterable[onnx.ModelProto], folder: Path) -> bool:
    """Changes the weights where they lie in `folder`, so that no copy is needed.

    No other graph may use that folder's weights afterwards. Returns whether any
    changed.
    """
    if not has_vnni():
        return False
    # Graphs and tensors may share their bytes. Those change for all, or for none.
    sharers = defaultdict[Place | int, list[tuple[Index, TensorProto]]](list)
    for model in models:
        index = Index(model.graph, folder)
        for tensor in model.graph.initializer:
            key = place_of(tensor) if is_external(tensor) else len(sharers)
            sharers[key].append((index, tensor))
    has_changed = False
    for key, group in sharers.items():
        if all(_may_sign(index, tensor) for index, tensor in group):
            has_changed = True
            if isinstance(key, Place):
                _flip_in_file(key, folder)
            for index, tensor in group:
                _declare_signed(index, tensor)
    return has_changed


def _may_sign(index: Index, tensor: TensorProto) -> bool:
    def is_centred(node: NodeProto) -> bool:
        zero = index.constant(operand(node, _ZERO_POINT))
        return zero is not None and bool((zero == _MIDDLE).all())

    users = index.users([tensor.name])
    return (
        tensor.data_type == TensorProto.UINT8
        and bool(users)
        and all(
            node.op_type == INTEGER_PRODUCT and slot == _WEIGHTS and is_centred(node)
            for node, slot in users
        )
    )


def _flip_in_file(place: Place, folder: Path) -> None:
    with (folder / place.location).open("r+b") as file:
        file.seek(place.offset)
        for chunk in place.chunks(folder):
            file.write((np.frombuffer(chunk, np.uint8) ^ _MIDDLE).data)


def _declare_signed(index: Index, tensor: TensorProto) -> None:
    if is_external(tensor):
        tensor.data_type = TensorProto.INT8
    else:
        values = (numpy_helper.to_array(tensor) ^ _MIDDLE).view(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in index.readers(tensor.name):
        node.input[_ZERO_POINT] = ""
