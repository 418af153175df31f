"""Makes new nodes and weights for a graph, valid at the model's opset."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..core.tensors import Array
from .external_data import WeightsFile

# The domain of ONNX Runtime's own operators.
MICROSOFT = "com.microsoft"
# From these opsets on, `axes` is an input and no longer an attribute.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_OTHER_AXES_AS_INPUT = 18

_numbers = itertools.count()


def new_name(prefix: str) -> str:
    return f"{prefix}{next(_numbers)}"


class Builder:
    """Collects new nodes and weights, whose unique names start with `prefix`.

    Large weights are written to `file` if there is one, and otherwise stay in memory.
    """

    def __init__(
        self, opset: int, prefix: str, file: WeightsFile | None = None
    ) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._prefix = prefix
        self._file = file
        self._domains: set[str] = set()

    def name(self) -> str:
        return new_name(self._prefix)

    def op(
        self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Adds a node, and returns the name of its first output."""
        name = self.name()
        node = helper.make_node(op_type, inputs, outputs or [name], name, **attributes)
        self.nodes.append(node)
        self._domains.add(node.domain)
        return str(node.output[0])

    def on_axes(
        self, op_type: str, name: str, axes: Sequence[int], **attributes: Any
    ) -> str:
        if self.opset < _AXES_AS_INPUT.get(op_type, _OTHER_AXES_AS_INPUT):
            return self.op(op_type, name, axes=list(axes), **attributes)
        return self.op(op_type, name, self.ints(*axes), **attributes)

    def cast(self, name: str, to: int) -> str:
        return self.op("Cast", name, to=to)

    def constant(self, value: Any, element_type: int) -> str:
        """Adds a Constant node, which is valid in a nested graph too."""
        array = np.array(value, helper.tensor_dtype_to_np_dtype(element_type))
        return self.op("Constant", value=numpy_helper.from_array(array))

    def ints(self, *values: int) -> str:
        return self.constant(values, TensorProto.INT64)

    def weight(self, values: Array | np.generic) -> str:
        """Adds an initializer, which `add_weights_to` puts into the model."""
        array = np.asarray(values)
        name = self.name()
        if self._file is None:
            self.weights.append(numpy_helper.from_array(array, name))
        else:
            self.weights.append(self._file.add(name, array))
        return name

    def view(self, stored: TensorProto) -> str:
        """Adds an initializer that has the same place in a file as another one."""
        view = copy.deepcopy(stored)
        view.name = self.name()
        self.weights.append(view)
        return str(view.name)

    def add_weights_to(self, model: onnx.ModelProto) -> None:
        """Adds the new weights to the model, and declares the new nodes' domains."""
        model.graph.initializer.extend(self.weights)
        self.weights = []
        declared = {opset.domain for opset in model.opset_import}
        for domain in sorted(self._domains - declared - {""}):
            model.opset_import.append(helper.make_opsetid(domain, 1))
