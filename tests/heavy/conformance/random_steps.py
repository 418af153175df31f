"""The steps that random graphs are made of.

Each takes the builder, a tensor's name and its value for an example request. It returns
the names of its results. A step may be invalid for its tensor, and is then dropped.
"""

import numpy as np
from onnx import TensorProto

from .random_graphs import BOOL, FLOAT, INT64


def words(text):
    return text.split()


UNARY = words(
    """Abs Neg Relu Relu LeakyRelu Elu Selu Sigmoid HardSigmoid HardSwish Tanh Erf Gelu
    Mish Softplus Softsign Exp Log Sqrt Reciprocal Floor Ceil Round Sign Sin Cos Atan
    Not IsNaN IsInf Identity""",
)
BINARY = words(
    """Add Add Sub Mul Mul Div Div Mod Min Max Pow PRelu Equal Less Greater LessOrEqual
    GreaterOrEqual And Or""",
)
REDUCTIONS = words("Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare")
NUMBERS = (2, 3, 7, 24, 41, 60, 255, 1000, -1, -3, 0.5, 0.1, 1e-3)


def axis_of(b, array):
    return int(b.pick([-1, -1, *range(array.ndim)]))


def partner(b, array):
    """Another tensor of the same type and shape, or a constant."""
    alike = [
        name
        for name, other in b.tensors.items()
        if other.dtype == array.dtype and other.ndim == array.ndim
    ]
    return b.pick(alike) if b.random.random() < 0.5 else number(b, array)


def number(b, array):
    value = b.pick(NUMBERS)
    return b.constant(value if array.dtype == FLOAT else int(value) or 5, array.dtype)


def weights(b, *shape):
    is_whole = b.random.random() < 0.3
    drawn = (
        b.random.integers(-2, 3, shape) if is_whole else b.random.normal(0, 0.5, shape)
    )
    return b.constant(drawn, FLOAT)


def unary(b, x, _):
    return b.op(b.pick(UNARY), x)


def binary(b, x, array):
    op, other = b.pick(BINARY), partner(b, array)
    if op == "Pow":
        other = b.constant(b.pick([2, 2, 3, 0.5, -1]), array.dtype)
    elif op in ("Div", "Mod") and array.dtype != FLOAT:
        if not np.all(b.tensors.get(other, 1)):
            raise ZeroDivisionError
    elif b.random.random() < 0.2:
        x, other = other, x
    fmod = {"fmod": int(array.dtype == FLOAT or b.pick([0, 1]))} if op == "Mod" else {}
    return b.op(op, x, other, **fmod)


def clip(b, x, array):
    low, high = b.pick([(0, 6), (-1, 1), (0, 255), (1e-9, np.inf), (-np.inf, 0)])
    if array.dtype != FLOAT:
        low, high = max(low, -99), min(high, 99)
    return b.op("Clip", x, b.constant(low, array.dtype), b.constant(high, array.dtype))


def cast(b, x, _):
    kinds = ["FLOAT", "FLOAT", "FLOAT", "INT64", "INT32", "BOOL"]
    return b.op("Cast", x, to=getattr(TensorProto, b.pick(kinds)))


def where(b, x, array):
    condition = b.op(b.pick(["Greater", "Less"]), x, b.constant(0, array.dtype))
    is_mask = array.dtype == FLOAT and b.random.random() < 0.4
    other = b.constant(b.pick([-np.inf, -1e9]), FLOAT) if is_mask else partner(b, array)
    return b.op("Where", condition, x, other)


def reduce(b, x, array):
    op = "Reduce" + b.pick(REDUCTIONS)
    return b.with_axes(op, x, [axis_of(b, array)], keepdims=int(b.pick([0, 1, 1])))


def along_an_axis(b, x, array):
    op = b.pick(["Softmax", "Softmax", "LogSoftmax", "LpNormalization", "Hardmax"])
    return b.op(op, x, axis=axis_of(b, array))


def locate(b, x, array):
    last = {"select_last_index": int(b.pick([0, 0, 1]))} if b.opset > 11 else {}
    keep = int(b.pick([0, 1]))
    op = b.pick(["ArgMax", "ArgMin"])
    return b.op(op, x, axis=axis_of(b, array), keepdims=keep, **last)


def top_k(b, x, _):
    k = b.constant([b.pick([1, 2, 3])])
    return b.op("TopK", x, k, largest=int(b.pick([0, 1, 1])), outputs=2)


def cumulate(b, x, array):
    flags = {name: int(b.pick([0, 0, 1])) for name in ("exclusive", "reverse")}
    return b.op("CumSum", x, b.constant(axis_of(b, array)), **flags)


def product(b, x, array):
    if b.random.random() < 0.3:
        order = [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2]
        return b.op("MatMul", x, b.op("Transpose", x, perm=order))
    width = b.pick([1, 5, 16])
    if array.ndim == 2 and b.random.random() < 0.5:
        return b.op("Gemm", x, weights(b, array.shape[1], width), weights(b, width))
    return b.op("MatMul", x, weights(b, array.shape[-1], width))


def normalise(b, x, array):
    op = b.pick(["Layer", "Batch", "Instance"]) + "Normalization"
    size = array.shape[-1 if op == "LayerNormalization" else 1]
    operands = [weights(b, size), weights(b, size)]
    if op == "BatchNormalization":
        operands += [weights(b, size), b.constant(np.full(size, 0.7), FLOAT)]
    return b.op(op, x, *operands)


def window(b, array):
    spatial, size = array.ndim - 2, int(b.pick([1, 2, 3, 3]))
    found = {
        "kernel_shape": [size] * spatial,
        "strides": [int(b.pick([1, 2]))] * spatial,
    }
    if b.random.random() < 0.25:
        return found | {"auto_pad": b.pick(["SAME_UPPER", "SAME_LOWER"])}
    return found | {"pads": [int(b.pick([0, size // 2]))] * 2 * spatial}


def convolve(b, x, array):
    settings, channels = window(b, array), array.shape[1]
    if b.random.random() < 0.25:
        kernel = weights(b, channels, 2, *settings["kernel_shape"])
        return b.op("ConvTranspose", x, kernel, **settings)
    kernel = weights(b, 4, channels, *settings["kernel_shape"])
    return b.op("Conv", x, kernel, weights(b, 4), **settings)


def pool(b, x, array):
    op = b.pick(["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
    if op.startswith("Global"):
        return b.op(op, x)
    settings = window(b, array) | {"ceil_mode": int(b.pick([0, 0, 1]))}
    if op == "AveragePool":
        settings["count_include_pad"] = int(b.pick([0, 1]))
    return b.op(op, x, **settings)


def resize(b, x, array):
    scales = [1, 1, *[b.pick([2, 0.5, 1.5, 3])] * (array.ndim - 2)]
    return b.op(
        "Resize",
        x,
        b.constant([], FLOAT),
        b.constant(scales, FLOAT),
        mode=b.pick(["nearest", "linear"]),
        coordinate_transformation_mode=b.pick(
            ["half_pixel", "asymmetric", "align_corners"]
        ),
    )


def pad(b, x, array):
    pads = np.zeros((2, array.ndim), int)
    pads[:, axis_of(b, array)] = [b.pick([0, 1, 2, 5]), b.pick([-1, 0, 1, 3])]
    mode = b.pick(["constant", "reflect", "edge"])
    return b.op("Pad", x, b.constant(pads.ravel()), mode=mode)


def cut(b, x, array):
    spans = [
        (1, 2**63 - 1, 1),
        (0, -1, 1),
        (0, 2, 1),
        (0, 99, 2),
        (-1, -(2**63), -1),
        (2, 5, 1),
    ]
    start, end, step = b.pick(spans)
    operands = ([start], [end], [axis_of(b, array)], [step])
    return b.op("Slice", x, *map(b.constant, operands))


def gather(b, x, array):
    indices = b.pick([0, -1, [0], [1, 0], [2, 2, -1]])
    return b.op("Gather", x, b.constant(indices), axis=axis_of(b, array))


def look_up(b, x, array):
    """With indices that the graph computes."""
    axis = axis_of(b, array)
    best = b.op("ArgMax", x, axis=axis)
    if b.random.random() < 0.5:
        return b.op("GatherElements", x, best, axis=axis)
    if b.random.random() < 0.5:
        return b.op("OneHot", best, b.constant(4), b.constant([0, 1], FLOAT))
    return b.op("Gather", weights(b, 8, 3), best)


def select(b, x, array):
    """The size of the result depends on the values."""
    chosen = b.op("Greater", x, b.constant(0, array.dtype))
    places = b.op("Transpose", b.op("NonZero", chosen))
    return b.op("GatherND", x, places)


def rearrange(b, x, array):
    axis, halves = axis_of(b, array), {"num_outputs": 2} if b.opset >= 18 else {}

    def order():
        return b.random.permutation(array.ndim).tolist()

    return b.pick(
        [
            lambda: b.op("Transpose", x, perm=order()),
            lambda: b.op("Reshape", x, b.constant(b.pick([[0, -1], [-1], [0, 2, -1]]))),
            lambda: b.op("Flatten", x, axis=axis),
            lambda: b.with_axes("Unsqueeze", x, [axis]),
            lambda: b.op("Concat", x, b.pick(list(b.tensors)), axis=axis),
            lambda: b.op("Tile", x, b.constant([1] * (array.ndim - 1) + [2])),
            lambda: b.op("Trilu", x, upper=int(b.pick([0, 1]))),
            lambda: b.op("Split", x, axis=axis, outputs=2, **halves),
        ]
    )()


def by_size(b, x, array):
    """Computes with a dimension of the tensor, as a mean or a position does."""
    size = b.op("Gather", b.op("Shape", x), b.constant(axis_of(b, array)))
    if array.dtype == BOOL or b.random.random() < 0.3:
        return b.op("Range", b.constant(0, INT64), size, b.constant(1, INT64))
    kind = TensorProto.FLOAT if array.dtype == FLOAT else TensorProto.INT64
    return b.op(b.pick(["Div", "Mul"]), x, b.op("Cast", size, to=kind))


STEPS = [
    *[unary, binary] * 5,
    *[reduce, product, rearrange, convolve, pool] * 2,
    *[clip, cast, where, along_an_axis, locate, top_k, cumulate, normalise, resize],
    *[pad, cut, gather, look_up, select, by_size],
]
