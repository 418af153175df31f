"""Classifies ONNX's operators by what they do with their operands."""

from onnx import NodeProto, TensorProto

WIDE_INTEGERS = {
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.UINT32,
    TensorProto.UINT64,
}
INTEGERS = WIDE_INTEGERS | {
    TensorProto.INT8,
    TensorProto.INT16,
    TensorProto.UINT8,
    TensorProto.UINT16,
}
# OpenVINO computes in these. It leaves doubles to the CPU provider.
NARROW_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
FLOATS = NARROW_FLOATS | {TensorProto.DOUBLE}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their output holds each value of their first operand, unchanged.
RESHAPING = names("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile")
GATHERING = names("Gather GatherElements GatherND")
SCATTERING = names("Scatter ScatterElements ScatterND")
# Their second operand indexes their first.
INDEXING = GATHERING | SCATTERING
_SELECTING = names(
    "Slice Split Compress Trilu DepthToSpace SpaceToDepth ReverseSequence"
)

# An integer result of these may be far larger than any operand.
GROWING = names(
    "Add Sub Mul Pow Neg Abs Sum MatMul Gemm Einsum CumSum "
    "ReduceSum ReduceProd ReduceSumSquare ReduceL1 ReduceL2 ReduceMean"
)
DIVIDING = names("Div Mod")
COMPARING = names("Equal Less LessOrEqual Greater GreaterOrEqual")
# Every operand is plain data, taken element by element.
ELEMENTWISE = (
    names("Add Sub Mul Pow Neg Abs Sum Min Max Clip Sign Relu PRelu Floor Ceil")
    | names("Cast CastLike BitShift BitwiseAnd BitwiseOr BitwiseXor BitwiseNot")
    | DIVIDING
    | COMPARING
)
MEASURING = names("Shape Size")
LOCATING = names("ArgMax ArgMin NonZero")
SOFTMAXES = names("Softmax LogSoftmax Hardmax")
# In older opsets, they take all axes from the given one onwards together.
SOFTMAX_ON_ONE_AXIS_FROM = 13
# They pick by size, so the last bit of a score can change their result completely.
RANKING = names("ArgMax ArgMin TopK Hardmax NonMaxSuppression")
# The size of their output depends on the values of their input.
SIZED_BY_VALUES = names("NonZero Compress Unique NonMaxSuppression")
RANDOM = names(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike "
    "Multinomial Bernoulli Sampling"
)

_ALL_DATA = ELEMENTWISE | INDEXING | names("Concat Where MatMul Gemm Einsum")
_FIRST_IS_DATA = (
    RESHAPING
    | _SELECTING
    | GROWING
    | MEASURING
    | LOCATING
    | names("ReduceLogSum ReduceLogSumExp")
    | names("ReduceMax ReduceMin TopK Unique Pad EyeLike Resize")
)
_FLOAT_CONTROL_OPERANDS = {
    "Resize": (1, 2),
    "Upsample": (1,),
    "Range": (0, 1, 2),
    "OneHot": (0, 1),
    "NonMaxSuppression": (3, 4),
    "Dropout": (1, 2),
}


def moves(node: NodeProto, slot: int) -> bool:
    """Returns whether the operand's values reach the output unchanged, if at all."""
    op = node.op_type
    if op in SCATTERING:
        return slot != 1 and all(
            a.name != "reduction" or a.s == b"none" for a in node.attribute
        )
    if op in RESHAPING | GATHERING | _SELECTING:
        return slot == 0
    return op == "Concat" or (op == "Where" and slot > 0)


def only_moves(node: NodeProto) -> bool:
    return any(moves(node, slot) for slot in range(len(node.input)))


def converts_to_float(node: NodeProto, slot: int) -> bool:
    return (node.op_type, slot) in {("DequantizeLinear", 0), ("QLinearConv", 8)}


def saturates(node: NodeProto, slot: int) -> bool:
    """Exporters write "to the end" as the largest integer here, and OpenVINO copes."""
    return (node.op_type, slot) in {
        ("Slice", 1),
        ("Slice", 2),
        ("Loop", 0),
        ("NonMaxSuppression", 2),
    }


def is_control_operand(node: NodeProto, slot: int, is_wide_integer: bool) -> bool:
    """Returns whether the operand is a size, axis, count or unguarded index.

    An integer operand counts as one unless it is known to be data.
    """
    op = node.op_type
    if slot in _FLOAT_CONTROL_OPERANDS.get(op, ()):
        return True
    is_data = op in _ALL_DATA or (op in _FIRST_IS_DATA and slot == 0)
    return is_wide_integer and not (is_data or converts_to_float(node, slot))
