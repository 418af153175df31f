"""Knows along which axes each operator treats entries independently."""

from collections.abc import Sequence

from onnx import NodeProto

from ...graph import operators
from ...graph.index import Graph
from ...graph.operators import SOFTMAX_ON_ONE_AXIS_FROM, SOFTMAXES, names
from ...graph.protos import ML_DOMAIN, all_nodes, attribute, bodies, describe, operand


class RowsMix(Exception):
    """Requests must not share a run. The text says why."""


# Every axis is independent, or those that are not change their size, which is seen.
_ANY_AXIS = operators.ELEMENTWISE | names(
    "Identity Transpose Expand Where Not And Or Xor Mean IsNaN IsInf Round Reciprocal "
    "Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh "
    "Sigmoid HardSigmoid HardSwish Swish Mish Softplus Softsign Elu Selu Celu Gelu "
    "LeakyRelu ThresholdedRelu Shrink Dropout QuantizeLinear DequantizeLinear OneHot "
    "Tile Split ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 "
    "ReduceLogSum ReduceLogSumExp ReduceSumSquare ArgMax ArgMin StringConcat "
    "RegexFullMatch BiasGelu FastGelu QuickGelu QLinearAdd QLinearMul QLinearSigmoid "
    "QLinearLeakyRelu"
)
# The first axis is a batch by their definition.
_FIRST_AXIS = names(
    "Conv ConvTranspose ConvInteger QLinearConv MaxPool AveragePool LpPool "
    "GlobalMaxPool GlobalAveragePool GlobalLpPool BatchNormalization "
    "InstanceNormalization LRN GroupNormalization DepthToSpace SpaceToDepth Resize "
    "Upsample GridSample Col2Im Attention MultiHeadAttention RotaryEmbedding "
    "EmbedLayerNormalization STFT SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization FusedConv TfIdfVectorizer Tokenizer StringSplit "
    "QLinearAveragePool QLinearGlobalAveragePool CDist"
)
# They work along one axis, and this is its default.
_ALONG_AXIS = {
    "Concat": 0,
    "QLinearConcat": 0,
    "TopK": -1,
    "LpNormalization": -1,
    "GatherElements": 0,
    "ScatterElements": 0,
}
_LAYER_NORMS = names("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3, "MatMulNBits": 1}
_RECURRENT = names("LSTM GRU RNN")
_PLAIN_IN_A_BRANCH = operators.ELEMENTWISE | names(
    "Identity Squeeze Unsqueeze Constant"
)


def require_independent_axis(
    graph: Graph, node: NodeProto, name: str, axis: int, shapes: Sequence[Sequence[int]]
) -> None:
    """Raise unless the node keeps apart the entries of tensor `name` along `axis`.

    The caller has seen that the result has an axis of that size too. `shapes` are those
    of the node's inputs.
    """
    if bodies(node):
        inner = (n for body in bodies(node) for n in all_nodes(body))
        if node.op_type != "If" or any(
            n.op_type not in _PLAIN_IN_A_BRANCH for n in inner
        ):
            raise RowsMix(f"its rows cannot be followed through {describe(node)}")
        return
    slots = [slot for slot, input_name in enumerate(node.input) if input_name == name]
    for slot in slots:
        verdict = _is_independent(graph, node, slot, axis, len(shapes[slot]))
        if verdict is None:
            raise RowsMix(f"it is not known how {describe(node)} treats rows")
        if not verdict:
            raise RowsMix(f"its rows depend on each other at {describe(node)}")


def _is_independent(
    graph: Graph, node: NodeProto, slot: int, axis: int, rank: int
) -> bool | None:
    op = node.op_type
    if op in _ANY_AXIS:
        return True
    if op in _FIRST_AXIS or node.domain == ML_DOMAIN:
        is_weight = slot > 0 and (
            "Conv" in op or op in ("CDist", "ArrayFeatureExtractor")
        )
        is_one_row = node.domain == ML_DOMAIN and rank == 1 and op == "Normalizer"
        trains = attribute(node, "training_mode")
        return axis == 0 and not (is_weight or is_one_row or trains)
    if op in _ALONG_AXIS:
        return bool(axis != attribute(node, "axis", _ALONG_AXIS[op]) % rank)
    if op in SOFTMAXES and graph.opset >= SOFTMAX_ON_ONE_AXIS_FROM:
        return bool(axis != attribute(node, "axis", -1) % rank)
    if op in SOFTMAXES or op in _LAYER_NORMS:
        # These take all axes from one onwards together.
        return bool(axis < attribute(node, "axis", 1 if op in SOFTMAXES else -1) % rank)
    if op in _PRODUCTS:
        return axis != (max(rank - 2, 0) if slot == _PRODUCTS[op] else rank - 1)
    if op in ("Gemm", "FusedGemm", "QGemm"):
        return slot == 2 or (slot == 0 and axis == attribute(node, "transA", 0))
    if op in _RECURRENT:
        batch_axis = 0 if attribute(node, "layout") or slot == 4 else 1
        return slot in (0, 4, 5, 6) and axis == batch_axis
    if op.startswith("DynamicQuantize"):
        return False
    if op == "StringNormalizer":
        return not attribute(node, "stopwords")  # It removes the rows that are one.
    if op == "Gather":
        return slot == 1 or axis != attribute(node, "axis", 0) % rank
    if op == "GatherND":
        return slot == 1 or axis < attribute(node, "batch_dims", 0)
    if op == "Einsum":
        return _is_kept_by_einsum(node, slot, axis, rank)
    touched = _axes_touched(graph, node, rank)
    return None if touched is None else axis not in {each % rank for each in touched}


def _is_kept_by_einsum(node: NodeProto, slot: int, axis: int, rank: int) -> bool | None:
    terms, arrow, result = (
        attribute(node, "equation").decode().replace(" ", "").partition("->")
    )
    letters = terms.split(",")[slot]
    letters = letters.replace("...", "." * (rank - len(letters) + 3))
    return letters[axis] in result if arrow else None


def _axes_touched(graph: Graph, node: NodeProto, rank: int) -> Sequence[int] | None:
    """Returns the axes along which the node moves or combines values, if known."""

    def setting(slot: int, name: str) -> list[int] | None:
        if not operand(node, slot):
            from_attribute: list[int] | None = attribute(node, name)
            return from_attribute
        values = graph.integer_constants.get(node.input[slot])
        return None if values is None else values.ravel().tolist()

    op = node.op_type
    if op == "CumSum":
        return setting(1, "axis")
    if op == "MeanVarianceNormalization":
        return list(attribute(node, "axes", [0, 2, 3]))
    if op == "Trilu":
        return [-2, -1]
    if op == "ReverseSequence":
        return [attribute(node, "time_axis", 0)] if rank > 1 else []
    if op == "Slice":
        # A slice that keeps every row leaves them in place, unless it steps backwards.
        steps = setting(4, "steps") if operand(node, 4) else [1]
        if steps is not None and min(steps, default=1) > 0:
            return []
        return setting(3, "axes")
    if op == "Pad":
        pads = setting(1, "pads")
        axes = setting(3, "axes") if operand(node, 3) else range(rank)
        if pads is None or axes is None:
            # Computed pads could shift the rows only by cutting as many as they add.
            return []
        return [a for i, a in enumerate(axes) if pads[i] or pads[i + len(axes)]]
    return None
