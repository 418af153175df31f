"""Seeded small graphs of common operators, with awkward requests for them."""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .node_tests import CPU, open_bare

FLOAT, INT32, INT64, BOOL = np.float32, np.int32, np.int64, np.bool_
OPSETS = (11, 13, 17, 18, 20)
# A name stands for a free dimension.
SHAPES = (
    ("n", 4),
    ("n", 16),
    ("n", "k"),
    ("n", "k"),
    ("n", "k", 8),
    ("n", 3, "k"),
    ("n", 2, "h", "w"),
    ("n", 2, "h", "w"),
    ("n", 3, 8, 8),
)
FREE_SIZES = (1, 1, 2, 3, 4, 5, 7, 9, 16, 33)
ROW_COUNTS = (1, 1, 2, 3, 5)
VALUES = {
    "normal": lambda r, s: r.normal(0, 1, s),
    "positive": lambda r, s: r.uniform(0.1, 2, s),
    "zeros": lambda r, s: np.zeros(s),
    "all equal": lambda r, s: np.full(s, r.choice([1, -1, 41, 0.5, 255])),
    "mostly zeros": lambda r, s: r.normal(0, 3, s) * (r.random(s) < 0.3),
    "tied": lambda r, s: r.integers(-4, 5, s) / 2,
    "multiples": lambda r, s: r.integers(-9, 99, s) * r.choice([7, 41, 60]),
    "negative": lambda r, s: -r.uniform(5, 120, s),
    "large": lambda r, s: r.uniform(-1500, 1500, s),
    "timestamps": lambda r, s: 1.7e9 + r.integers(0, 10**6, s),
    "any size": lambda r, s: r.choice([-1, 1], s) * 10 ** r.uniform(-6, 11, s),
    "huge": lambda r, s: r.choice([-1, 1], s) * 10 ** r.uniform(10, 37, s),
}


def values(random, style, shape, dtype):
    array = np.asarray(VALUES[style](random, shape))
    if dtype != FLOAT:
        bounds = np.iinfo(dtype)
        array = np.round(array).clip(bounds.min / 2, bounds.max / 2)
    return array.astype(dtype)


@dataclass
class RandomGraph:
    name: str
    model: onnx.ModelProto
    # The style of each request's values, and its inputs.
    requests: list


class Builder:
    """Grows a graph a step at a time. A step stays only if the CPU provider runs it."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = int(self.pick(OPSETS))
        shape = self.pick(SHAPES)
        dtype = self.pick([FLOAT] * 8 + [INT64, INT32])
        self.inputs = dict.fromkeys(["x", "y"][: self.pick([1, 1, 2])], (shape, dtype))
        self.nodes, self.constants = [], []
        self.example = self.request("positive", {"n": 3, "k": 6, "h": 9, "w": 10})
        # What each tensor holds for the example.
        self.tensors = dict(self.example)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def request(self, style, sizes):
        return {
            name: values(self.random, style, [sizes.get(d, d) for d in shape], dtype)
            for name, (shape, dtype) in self.inputs.items()
        }

    def constant(self, value, dtype=INT64):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def with_axes(self, op_type, name, axes, **attributes):
        since = 13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18
        if self.opset < since:
            return self.op(op_type, name, axes=axes, **attributes)
        return self.op(op_type, name, self.constant(axes), **attributes)

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
            )
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(self.tensors[name].dtype), None
            )
            if name in self.tensors
            else onnx.ValueInfoProto(name=name)
            for name in outputs
        ]
        return helper.make_model(
            helper.make_graph(self.nodes, "random", inputs, results, self.constants),
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=9,
        )

    def grow(self, step):
        """Returns whether the step could be added."""
        counts = len(self.nodes), len(self.constants)
        names = list(self.tensors)
        source = names[-1] if self.random.random() < 0.75 else self.pick(names)
        with contextlib.suppress(Exception):
            made = step(self, source, self.tensors[source])
            made = [made] if isinstance(made, str) else made
            arrays = open_bare(self.model(made), CPU).run(None, self.example)
            if all(0 < array.size < 20_000 for array in arrays):
                self.tensors |= zip(made, arrays, strict=True)
                return True
        del self.nodes[counts[0] :], self.constants[counts[1] :]
        return False


def generate(seed, steps):
    """`steps` are functions of the builder, a tensor's name and its example value."""
    builder = Builder(seed)
    wanted = builder.random.integers(2, 7)
    while wanted:
        wanted -= builder.grow(builder.pick(steps))
    # A node whose values reach no output could be skipped, and its faults with it.
    readers = [node for node in builder.nodes if node.op_type != "Shape"]
    used = {name for node in readers for name in node.input}
    outputs = [n for n in builder.tensors if n not in used and n not in builder.inputs]
    requests = []
    for style in VALUES:
        sizes = {name: builder.pick(FREE_SIZES) for name in "khw"}
        sizes["n"] = builder.pick(ROW_COUNTS)
        requests.append((style, builder.request(style, sizes)))
    return RandomGraph(f"graph-{seed}", builder.model(outputs), requests)
