"""Turns an operator's example into requests at the edges of what it takes."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

INTEGERS = (0, -1, 1, 200, -200, 2**31, -(2**63), 2**63 - 1)
FLOATS = (0, -1, 200, -200, 1e30, np.nan, np.inf)
# Attributes that an example may leave out, and that have a value for each spatial axis.
WINDOWS = {"pads": 2, "strides": 1, "dilations": 1, "output_padding": 1}
PAIRS = 15


@dataclass
class EdgeCases:
    """One model, and requests for it by their descriptions."""

    name: str
    model: onnx.ModelProto
    requests: dict

    @property
    def operator(self):
        return self.model.graph.node[0].op_type


def around(name, model, inputs, seed=0):
    """The example with other inputs, and then with each of its attributes changed."""
    model = with_free_shapes(model)
    shapes, values = dict(other_shapes(inputs)), dict(other_values(inputs))
    requests = {"as given": inputs, **shapes, **values}
    random = np.random.default_rng(seed)
    firsts = sorted(shapes | values)
    for _ in range(PAIRS if firsts else 0):
        first = firsts[random.integers(len(firsts))]
        seconds = [*other_values(requests[first]), *other_shapes(requests[first])]
        second, request = seconds[random.integers(len(seconds))]
        requests[f"{first}, {second}"] = request
    yield EdgeCases(name, model, requests)
    if integers := with_integers(model, inputs):
        changed, cast = integers
        requests = dict([*other_shapes(cast), *other_values(cast)])
        yield EdgeCases(f"{name}, in INT32", changed, requests)
    for change, changed in other_attributes(model, inputs):
        yield EdgeCases(f"{name}, {change}", changed, {"as given": inputs, **shapes})


def with_free_shapes(model):
    model = copy.deepcopy(model)
    for value in model.graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            dimension.Clear()
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return model


def with_integers(model, inputs):
    """Integers have kernels of their own, and a division by zero kills the process."""
    floats = {name for name, array in inputs.items() if array.dtype == np.float32}
    if not floats:
        return None
    model = copy.deepcopy(model)
    for value in [*model.graph.input, *model.graph.output]:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.INT32
    whole = {n: np.nan_to_num(inputs[n]).clip(-99, 99).astype(np.int32) for n in floats}
    return model, inputs | whole


def resized(array, shape):
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def other_shapes(inputs):
    for size in sorted({size for array in inputs.values() for size in array.shape}):
        for new in {0, 1, size + 1} - {size}:
            yield (
                f"every size {size} is {new}",
                {
                    name: resized(array, [new if s == size else s for s in array.shape])
                    for name, array in inputs.items()
                },
            )
    for name, array in inputs.items():
        for axis, size in enumerate(array.shape):
            # A vector that is far too long can overrun a buffer of one for each axis.
            for new in {0, 1, size + 1, size + 20 * (array.ndim == 1)} - {size}:
                shape = (*array.shape[:axis], new, *array.shape[axis + 1 :])
                yield f"{name} is {list(shape)}", inputs | {name: resized(array, shape)}


def other_values(inputs):
    for name, array in inputs.items():
        if array.dtype.kind == "f":
            values = FLOATS
        elif array.dtype.kind in "iu":
            bounds = np.iinfo(array.dtype)
            values = sorted({min(max(v, bounds.min), bounds.max) for v in INTEGERS})
        else:
            values = (False, True) if array.dtype == bool else ("",)
        # A short tensor often holds a size or a pad for each axis.
        places = range(array.size) if 1 < array.size <= 8 else range(array.size)[1:2]
        for value, place in itertools.product(values, [slice(None), *places]):
            changed = array.copy()
            with np.errstate(over="ignore"):
                changed.flat[place] = value
            where = name if place == slice(None) else f"{name}[{place}]"
            yield f"{where} = {value}", inputs | {name: changed}


def other_attributes(model, inputs):
    node = model.graph.node[0]
    given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    known = onnx.defs.get_schema(node.op_type, node.domain).attributes
    spatial = max((array.ndim for array in inputs.values()), default=0) - 2
    for name, count in WINDOWS.items():
        if name in known and spatial > 0:
            given.setdefault(
                name, [int(name in ("strides", "dilations"))] * spatial * count
            )
    for name, value in given.items():
        if name in ("size", "blocksize", "num_outputs", "k"):
            others = [9]
        elif name in (*WINDOWS, "kernel_shape", "output_shape", "pooled_shape"):
            others = [[9] * len(value), [*value[:-1], 9]][: len(value)]
        else:
            continue
        for other in others:
            changed = copy.deepcopy(model)
            attributes = changed.graph.node[0].attribute
            kept = [a for a in attributes if a.name != name]
            del attributes[:]
            attributes.extend([*kept, helper.make_attribute(name, other)])
            yield f"{name} = {other}", changed
