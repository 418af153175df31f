"""What each operator needs of its operands, where the CPU provider does not check.

Given anything else, it kills the process, reads past a buffer, or leaves part of its
output unwritten, so that it returns what an earlier request left there. The edge search
of `make conformance` found these cases.

Each function yields the faults of one node. It yields none if the graph rules them out.
"""

import functools
import operator
from collections.abc import Callable, Iterator

import numpy as np
from onnx import TensorProto, helper

from ...core.errors import LoadError
from ...graph.operators import INTEGERS
from ...graph.protos import attribute, describe
from .operands import Fault, Operands
from .terms import Term

Precondition = Callable[[Operands], Iterator[Fault]]
_PAST_THE_FIRST = slice(1, None)


def _not_empty(*slots: int, axes: slice = slice(None)) -> Precondition:
    """With no slots, this is about all operands."""

    def faults(operands: Operands) -> Iterator[Fault]:
        for slot in slots or range(len(operands.node.input)):
            if operands.may_be_empty(slot, axes):
                yield Fault(operands.is_empty(slot, axes), f"operand {slot} is empty")

    return faults


def _with_attribute(name: str, precondition: Precondition) -> Precondition:
    return lambda operands: (
        iter(()) if attribute(operands.node, name) is None else precondition(operands)
    )


def _division(operands: Operands) -> Iterator[Fault]:
    graph = operands.graph
    node = operands.node
    kinds = {graph.types[n] for n in [*node.input, *node.output] if n in graph.types}
    if not kinds:
        raise LoadError(
            f"cannot tell whether {describe(node)} divides integers, which a request "
            "could use to end the server: save the model with the types of its tensors"
        )
    known = graph.integer_constants.get(operands.name(1))
    if kinds.isdisjoint(INTEGERS) or (
        known is not None and not np.isin(known, [0, -1]).any()
    ):
        return
    yield Fault(operands.values(1).equals(0), "integer division by zero")
    for kind in kinds & {TensorProto.INT32, TensorProto.INT64}:
        # The smallest integer divided by -1 raises the same signal.
        add = operands.add
        dtype = helper.tensor_dtype_to_np_dtype(kind)
        overflows = add.op(
            "And",
            add.op("Equal", operands.name(0), add.constant(np.iinfo(dtype).min, kind)),
            add.op("Equal", operands.name(1), add.constant(-1, kind)),
        )
        yield Fault(Term.values(add, overflows) > 0, "integer division that overflows")


def _pad(operands: Operands) -> Iterator[Fault]:
    mode = attribute(operands.node, "mode", b"constant").decode()
    if mode == "constant":
        return
    sizes = (
        operands.shape(0)[operands.values(3)] if operands.name(3) else operands.shape(0)
    )
    pads = operands.setting(1, "pads")
    before, after = pads.halves()
    # A negative pad cuts the tensor short before the other side is padded.
    kept = sizes + before - before.at_least(0) + after - after.at_least(0)
    room = {"reflect": kept - 1, "wrap": kept}.get(mode, kept * pads.LARGE)
    too_long = (pads > 0) & (pads > room.joined(room))
    yield Fault(too_long, f"a pad in mode {mode!r} is longer than the data allows")


def _concat(operands: Operands) -> Iterator[Fault]:
    """The provider compares the shapes of operands only if they hold something."""
    graph = operands.graph
    node = operands.node
    axis = attribute(node, "axis")
    slots = range(len(node.input))
    others = set()
    for name in node.input:
        dimensions = list(graph.dimensions.get(name, ()))
        if len(dimensions) == 1:
            return
        others.add(
            tuple(d for i, d in enumerate(dimensions) if i != axis % len(dimensions))
            or ("",)
        )
    if len(others) == 1 and "" not in others.pop():
        return
    if not any(map(operands.may_be_empty, slots)):
        return
    empty = [operands.is_empty(slot) for slot in slots]
    takes_room = [empty[slot] & (operands.shape(slot)[axis] > 0) for slot in slots]
    mismatch = functools.reduce(operator.or_, takes_room) & ~functools.reduce(
        operator.and_, empty
    )
    yield Fault(mismatch, "the shape of an empty operand does not match the others")


def _matmul(left: int, right: int) -> Precondition:
    def faults(operands: Operands) -> Iterator[Fault]:
        graph = operands.graph
        names = (operands.name(left), operands.name(right))
        is_matrix = [(graph.rank(name) or 0) > 1 for name in names]
        is_float = operands.node.op_type == "MatMul"
        # The provider fuses a Transpose into the product, which then has the fault too.
        sources = [graph.producers.get(name) for name in names]
        is_fused = any(source and source.op_type == "Transpose" for source in sources)
        if (is_float and all(is_matrix) and not is_fused) or any(
            matrix and not operands.may_be_empty(slot)
            for matrix, slot in zip(is_matrix, (left, right), strict=True)
        ):
            return
        a = operands.shape(left)
        b = operands.shape(right)
        a_is_vector = a.length().equals(1)
        b_is_vector = b.length().equals(1)
        yield Fault(
            a_is_vector & b_is_vector & a[-1].differs(b[-1]),
            "the vectors differ in length",
        )
        empty = a[-1].equals(0)
        if is_float and not is_fused:
            empty &= a_is_vector | b_is_vector
        yield Fault(empty, "the axis that is summed over is empty")

    return faults


def _conv_transpose(operands: Operands) -> Iterator[Fault]:
    yield from _not_empty(0, axes=_PAST_THE_FIRST)(operands)
    yield from _not_empty(1)(operands)
    node = operands.node
    strides, dilations = (attribute(node, n, [1]) for n in ("strides", "dilations"))
    extra = attribute(node, "output_padding", [0])
    if np.any(np.greater_equal(extra, strides)):
        yield Fault(
            Term.of(operands.add, 1) > 0, "output_padding is not below the stride"
        )
    if expected := attribute(node, "output_shape"):
        sizes = operands.shape(0)[2:]
        kernel = operands.shape(1)[2:]
        reached = (sizes - 1) * strides + (kernel - 1) * dilations + 1
        # Some exporters list the batch and the channels too.
        spatial = len(attribute(node, "kernel_shape", ())) or (
            (operands.graph.rank(operands.name(1)) or len(expected) + 2) - 2
        )
        gap = Term.of(operands.add, expected[-spatial:]) - reached
        yield Fault(gap >= strides, "the input is too small for output_shape")


def _lstm(operands: Operands) -> Iterator[Fault]:
    """GRU and RNN check their weights themselves."""
    yield from _not_empty(0)(operands)
    shapes = [
        operands.graph.shapes.get(operands.name(slot), (None,)) for slot in range(3)
    ]
    hidden = attribute(operands.node, "hidden_size", 0)
    directions = 2 if attribute(operands.node, "direction") == b"bidirectional" else 1
    gates = (directions, 4 * hidden)
    if shapes[0][-1] and shapes[1:] == [(*gates, shapes[0][-1]), (*gates, hidden)]:
        return
    expected = Term.of(operands.add, gates)
    yield Fault(
        operands.shape(1).differs(expected.joined(operands.shape(0)[-1]))
        | operands.shape(2).differs(expected.joined(hidden)),
        "the shapes of the weights do not match the input's",
    )


def _top_k(operands: Operands) -> Iterator[Fault]:
    if operands.may_be_empty(0):
        wants_some = (operands.setting(1, "k") > 0).any()
        yield Fault(operands.is_empty(0) & wants_some, "operand 0 is empty")


def _gather_nd(operands: Operands) -> Iterator[Fault]:
    if operands.may_be_empty(0):
        yield Fault(operands.is_empty(0) & ~operands.is_empty(1), "operand 0 is empty")
    if count := attribute(operands.node, "batch_dims", 0):
        batch = operands.shape(0)[:count]
        yield Fault(
            batch.differs(operands.shape(1)[:count]) | batch.equals(0).any(),
            "the batch dimensions are empty or differ",
        )


def _along_axis(default: int) -> Precondition:
    """The axis that the node works along must not be empty."""

    def faults(operands: Operands) -> Iterator[Fault]:
        axis = attribute(operands.node, "axis", default)
        return _not_empty(0, axes=slice(axis, axis + 1 or None))(operands)

    return faults


def _scan(operands: Operands) -> Iterator[Fault]:
    """With no iteration, the provider leaves the final state unwritten."""
    count = len(operands.node.input)
    return _not_empty(
        *range(count - attribute(operands.node, "num_scan_inputs"), count)
    )(operands)


def _roi_align(operands: Operands) -> Iterator[Fault]:
    images = operands.values(2)
    yield Fault(
        (images < 0) | (images >= operands.shape(0)[0]), "a batch index is out of range"
    )
    yield Fault(operands.is_empty(0) & ~operands.is_empty(1), "operand 0 is empty")


def _max_unpool(operands: Operands) -> Iterator[Fault]:
    node = operands.node
    shape = operands.shape(0)
    if operands.name(2):
        size = operands.values(2).product()
    else:
        kernel = attribute(node, "kernel_shape")
        pads = np.reshape(attribute(node, "pads", [0, 0]), (2, -1)).sum(0).tolist()
        spatial = (shape[2:] - 1) * attribute(node, "strides", [1]) + kernel - pads
        size = shape[:2].joined(spatial).product()
    indices = operands.values(1)
    yield Fault((indices < 0) | (indices >= size), "an index is out of range")


def _col2im(operands: Operands) -> Iterator[Fault]:
    node = operands.node
    image = operands.values(1)
    block = operands.values(2)
    sizes = image.joined(block)
    yield Fault((sizes < 1) | (sizes > sizes.LARGE), "a size is out of range")
    pads = np.reshape(attribute(node, "pads", [0, 0]), (2, -1)).sum(0).tolist()
    room = image + pads - (block - 1) * attribute(node, "dilations", [1]) - 1
    positions = (room // attribute(node, "strides", [1]) + 1).product()
    shape = operands.shape(0)
    area = block.product().at_least(1)
    yield Fault(
        (room < 0).any()
        | image.length().differs(block.length())
        | shape[2].differs(positions)
        | shape[1].differs(shape[1] // area * area)
        | operands.is_empty(0, _PAST_THE_FIRST),
        "the input's shape does not match the sizes of the image and the block",
    )


def _affine_grid(operands: Operands) -> Iterator[Fault]:
    size = operands.values(1)
    spatial = size.length() - 2
    yield Fault(
        operands.shape(0).differs(size[0].joined(spatial, spatial + 1))
        | (size[2:] < 1).any(),
        "theta's shape does not match the size",
    )


def _rotary_embedding(operands: Operands) -> Iterator[Fault]:
    node = operands.node
    if node.domain == "com.microsoft":
        cache = 2
        positions = operands.values(1)
        # A single position is that of the first token.
        is_offset = positions.length().equals(1).as_number()
        last = positions + is_offset * (operands.shape(0)[-2] - 1)
    else:
        cache = 1
        heads = attribute(node, "num_heads", 0)
        is_flat = operands.shape(0).length().equals(3).as_number()
        size = operands.shape(0)[-1] // (is_flat * heads).at_least(1)
        turned = attribute(node, "rotary_embedding_dim", 0) or size
        yield Fault(
            (operands.shape(cache)[-1] * 2).differs(turned),
            "the cache's width does not match the head's",
        )
        if not operands.name(3):
            return
        positions = operands.values(3)
        last = positions
    yield Fault(
        (positions < 0)
        | (positions >= operands.shape(cache)[0])
        | (last >= operands.shape(cache)[0]),
        "a position is out of range",
    )


def _attention(operands: Operands) -> Iterator[Fault]:
    node = operands.node
    if node.domain == "com.microsoft":
        return  # That is another operator, and it checks its operands.
    yield from _not_empty(0, 1, 2, axes=_PAST_THE_FIRST)(operands)
    if all(operands.graph.is_static(operands.name(slot)) for slot in range(3)):
        return
    query, key, value = map(operands.shape, range(3))
    # With three axes, the last one holds all heads.
    heads = [attribute(node, f"{kind}_num_heads", 1) for kind in ("q", "kv")]
    is_flat = query.length().equals(3)
    yield Fault(
        key[:-1].differs(value[:-1])
        | (is_flat & (query[-1] * heads[1]).differs(key[-1] * heads[0])),
        "the shapes of query, key and value do not match",
    )


def _dft(operands: Operands) -> Iterator[Fault]:
    yield from _not_empty(0)(operands)
    if operands.name(2):
        axis = operands.values(2)
        rank = operands.shape(0).length()
        yield Fault(
            axis.equals(-1) | (axis >= rank - 1) | (axis + rank < 0),
            "the axis is out of range",
        )


def _resize(operands: Operands) -> Iterator[Fault]:
    graph = operands.graph
    node = operands.node
    scales = 2 if len(node.input) > 2 else 1
    axes = attribute(node, "axes")
    count = len(axes) if axes else graph.rank(operands.name(0))
    for slot in (scales, scales + 1):
        if operands.name(slot) and graph.shapes.get(operands.name(slot)) not in [
            (0,),
            (count,),
        ]:
            length = operands.shape(slot).product()
            expected = count or operands.shape(0).length()
            yield Fault(
                (length > 0) & length.differs(expected),
                f"operand {slot} does not have one value for each axis",
            )


def _stft(operands: Operands) -> Iterator[Fault]:
    yield from _not_empty(0)(operands)
    if operands.graph.shapes.get(operands.name(0), (None,))[-1:] != (1,):
        is_complex = operands.shape(0)[2:].product() > 1
        yield Fault(is_complex, "ONNX Runtime reads past the end of a complex signal")
    if operands.name(2):
        yield from _not_empty(2)(operands)
    for slot in (1, 3):
        known = operands.graph.integer_constants.get(operands.name(slot))
        if operands.name(slot) and (known is None or (known < 1).any()):
            yield Fault(operands.values(slot) < 1, f"operand {slot} is not positive")


def _array_feature_extractor(operands: Operands) -> Iterator[Fault]:
    known = operands.graph.integer_constants.get(operands.name(1))
    if known is None or (known < 0).any():
        yield Fault(operands.values(1) < 0, "an index is negative")


def _trilu(operands: Operands) -> Iterator[Fault]:
    if operands.name(1) in operands.graph.from_values:
        diagonal = operands.values(1)
        yield Fault(diagonal < -(2**62), "k is out of range")


PRECONDITIONS: dict[str, Precondition] = {
    "AffineGrid": _affine_grid,
    "ArgMax": _along_axis(0),
    "ArgMin": _along_axis(0),
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Attention": _attention,
    "Col2Im": _col2im,
    "Concat": _concat,
    "Conv": _not_empty(1),
    "ConvInteger": _not_empty(1),
    "ConvTranspose": _conv_transpose,
    "DFT": _dft,
    "Div": _division,
    "Einsum": _not_empty(),
    "GRU": _not_empty(0),
    "GatherND": _gather_nd,
    "GridSample": _not_empty(0, axes=_PAST_THE_FIRST),
    "InstanceNormalization": _not_empty(0, axes=_PAST_THE_FIRST),
    "LRN": _not_empty(0, axes=_PAST_THE_FIRST),
    "LSTM": _lstm,
    "LpNormalization": _along_axis(-1),
    "MatMul": _matmul(0, 1),
    "MatMulInteger": _matmul(0, 1),
    "MaxUnpool": _max_unpool,
    "Mod": _division,
    "NonMaxSuppression": _not_empty(2, 3, 4),
    "OneHot": _not_empty(0),
    "Pad": _pad,
    "QLinearConv": _not_empty(3),
    "QLinearMatMul": _matmul(0, 3),
    "QuantizeLinear": _with_attribute("block_size", _not_empty(0)),
    "RNN": _not_empty(0),
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "RotaryEmbedding": _rotary_embedding,
    "STFT": _stft,
    "Scan": _scan,
    "TopK": _top_k,
    "Trilu": _trilu,
    "Unique": _with_attribute("axis", _not_empty(0)),
    "Upsample": _resize,
}


def faults_of(operands: Operands) -> list[Fault]:
    precondition = PRECONDITIONS.get(operands.node.op_type)
    return list(precondition(operands)) if precondition else []
