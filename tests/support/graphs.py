"""Small ONNX models for tests."""

import json
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from np_gzip_core.tensors import DTYPES

RUNTIME = "mlserver_onnx_openvino.OpenVINOModel"


def floats(*values):
    return np.array(values, np.float32)


def longs(*values):
    return np.array(values, np.int64)


def tensor(name, datatype="FP32", shape=("n",)):
    kind = helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
    return helper.make_tensor_value_info(name, kind, shape)


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def graph(nodes, inputs, outputs, **constants):
    initializers = [
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in constants.items()
    ]
    return helper.make_graph(nodes, "test", inputs, outputs, initializers)


def model(nodes, inputs, outputs, opset=18, **constants):
    return helper.make_model(
        graph(nodes, inputs, outputs, **constants),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=9,
    )


def chain(nodes, shape=("n", "k"), result="FP32", opset=18, **constants):
    """A graph from the float input `x` to the output `y`."""
    x, y = tensor("x", shape=shape), tensor("y", result, None)
    return model(nodes, [x], [y], opset, **constants)


def unary(op, datatype="FP32", shape=("n",), **attributes):
    return model(
        [node(op, "x", "y", **attributes)],
        [tensor("x", datatype, shape)],
        [tensor("y", datatype, None)],
    )


def binary(op, datatype="FP32", result=None):
    return model(
        [node(op, "a b", "y")],
        [tensor("a", datatype, ["n"]), tensor("b", datatype, ["m"])],
        [tensor("y", result or datatype, ["k"])],
    )


def adder(amount, shape=("n", "k")):
    """y = x + amount, so an answer shows which version gave it."""
    return model(
        [node("Add", "x amount", "y")],
        [tensor("x", shape=shape)],
        [tensor("y", shape=shape)],
        amount=np.float32(amount),
    )


def echo(datatypes):
    """An input `in_T` and an output `out_T` for each datatype."""
    return model(
        [node("Identity", f"in_{t}", f"out_{t}") for t in datatypes],
        [tensor(f"in_{t}", t, [f"n_{t}", 2]) for t in datatypes],
        [tensor(f"out_{t}", t, [f"n_{t}", 2]) for t in datatypes],
    )


def heavy(width, amount=0, layers=1):
    """As `adder` on rows of `width`, with weights of 4 * width**2 bytes."""
    names = ["x", *(f"h{layer}" for layer in range(layers))]
    return model(
        [
            *(node("MatMul", f"{names[i]} w", names[i + 1]) for i in range(layers)),
            node("Add", f"{names[-1]} amount", "y"),
        ],
        [tensor("x", shape=["n", width])],
        [tensor("y", shape=["n", width])],
        w=np.eye(width, dtype=np.float32),
        amount=np.float32(amount),
    )


def save(folder, onnx_model, file="model.onnx"):
    path = Path(folder) / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(onnx_model.SerializeToString())
    return path


def save_settings(folder, extra=None, parameters=None, **settings):
    Path(folder).mkdir(parents=True, exist_ok=True)
    parameters = {"extra": extra or {}, **(parameters or {})}
    values = {"implementation": RUNTIME, "parameters": parameters, **settings}
    (Path(folder) / "model-settings.json").write_text(json.dumps(values))


def counter(step=1, count=None):
    """y = `step` times the input `count`, or times a fixed `count`, by a loop."""
    body = graph(
        [node("Identity", "go", "on"), node("Add", "sum step", "more")],
        [tensor("i", "INT64", []), tensor("go", "BOOL", []), tensor("sum", shape=[])],
        [tensor("on", "BOOL", []), tensor("more", shape=[])],
        step=np.float32(step),
    )
    start = [node("Cast", "count", "f", to=1), node("Mul", "f zero", "start")]
    loop = node("Loop", f"{'fixed' if count else 'count'} true start", "y", body=body)
    return model(
        [*start, loop],
        [tensor("count", "INT64", [])],
        [tensor("y", shape=[])],
        true=True,
        zero=np.float32(0),
        **({"fixed": np.int64(count)} if count else {}),
    )


def enlarger():
    """y is the mean of the picture `x`, once it has been resized to `sizes`."""
    resize = helper.make_node("Resize", ["x", "", "", "sizes"], ["large"])
    return model(
        [resize, node("ReduceMean", "large", "y", keepdims=0)],
        [tensor("x", shape=[1, 1, 2, 2]), tensor("sizes", "INT64", [4])],
        [tensor("y", shape=[])],
    )
