"""Works out what a graph shows of its tensors' values, without running it."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from ...engine.guards import MAX_FLOAT_INPUT
from ...graph import operators
from ...graph.index import Graph
from ...graph.operators import names
from ...graph.protos import attribute, operand

# A constant within this factor of 1 is an ordinary weight. Weights are trained to keep
# the size of what passes through them, however many layers there are.
_ORDINARY = 1e4
_DIGITS_OF_AN_INTEGER = math.log10(2**31)
_NEVER_NEGATIVE = names(
    "Abs Exp Relu Sigmoid HardSigmoid Softmax Softplus ReduceL1 ReduceL2 "
    "ReduceSumSquare"
)
_KEEPING_THE_LEAST = names(
    "Cast ReduceMax ReduceMin ReduceMean MaxPool GlobalMaxPool GlobalAveragePool"
)
_OF_ORDER_ONE = names(
    "Sigmoid HardSigmoid Tanh Erf Softmax Softsign Sign Sin Cos Atan Log Asinh "
    "LpNormalization LayerNormalization RMSNormalization InstanceNormalization "
    "GroupNormalization MeanVarianceNormalization LSTM GRU "
    "SimplifiedLayerNormalization SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization EmbedLayerNormalization"
)
_MULTIPLYING = names("Mul MatMul Gemm Conv ConvTranspose Einsum PRelu")


@dataclass(frozen=True)
class Range:
    # No value is below this.
    least: float = -math.inf
    # An estimate of the base 10 logarithm of the largest finite magnitude.
    digits: float = 0.0


class Ranges:
    """The `Range` of each tensor, for requests that pass the guards on the inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[str, Range] = {}
        # The constants that hold an infinity or a NaN.
        self.not_finite: set[str] = set()
        for name in graph.inputs:
            is_float = graph.types.get(name) in operators.FLOATS
            digits = math.log10(MAX_FLOAT_INPUT) if is_float else 0
            self._known[name] = Range(digits=digits)
        for node in graph.nodes:
            if node.op_type == "Constant":
                continue
            operands = [self[name] for name in node.input]
            result = Range(self._least(node, operands), self._digits(node, operands))
            self._known |= dict.fromkeys(filter(None, node.output), result)

    def __getitem__(self, name: str) -> Range:
        if name not in self._known:
            self._known[name] = self._of_values(name, self._graph.constant(name))
        return self._known[name]

    def _of_values(self, name: str, values: np.ndarray | None) -> Range:
        if values is None or not values.size or values.dtype.kind not in "fiub":
            return Range()
        low = float(values.min())
        high = float(values.max())
        largest = max(-low, high)
        if not math.isfinite(largest):
            self.not_finite.add(name)
            largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        is_large = largest > _ORDINARY and values.dtype.kind == "f"
        return Range(
            -math.inf if math.isnan(low) else low,
            math.log10(largest) if is_large else 0,
        )

    def excludes_zero(self, name: str) -> bool:
        values = self._graph.constant(name)
        return self[name].least > 0 if values is None else bool(np.all(values))

    def _least(self, node: NodeProto, operands: list[Range]) -> float:
        op = node.op_type
        lows = [operand.least for operand in operands]
        is_square = (op == "Mul" and node.input[0] == node.input[1]) or (
            op == "Pow" and self._graph.exponent(node) in (2, 4)
        )
        if op in operators.MEASURING:
            return 1  # A request with an empty input does not get this far.
        if op in _NEVER_NEGATIVE or is_square or op in operators.COMPARING:
            return 0
        if op == "Cast" and attribute(node, "to") not in operators.FLOATS:
            return 0 if lows[0] >= 0 else -math.inf
        if op in _KEEPING_THE_LEAST or (op == "ReduceSum" and lows[0] >= 0):
            is_flag = self._graph.types.get(node.input[0]) == TensorProto.BOOL
            return 0 if is_flag else lows[0]
        if op == "Sqrt":
            return math.sqrt(max(lows[0], 0))
        if op in ("Add", "Sum"):
            return sum(lows) if -math.inf not in lows else -math.inf
        if op == "Mul" and min(lows) >= 0:
            return lows[0] * lows[1] if min(lows) else 0
        if op == "Div" and min(lows) >= 0:
            return 0
        if op == "Max":
            return max(lows)
        if op == "Min":
            return min(lows)
        if op == "Clip":
            bound = lows[1] if operand(node, 1) else attribute(node, "min", -math.inf)
            return float(bound)
        moved = [low for slot, low in enumerate(lows) if operators.moves(node, slot)]
        return min(moved) if moved and op != "Trilu" else -math.inf

    def _digits(self, node: NodeProto, operands: list[Range]) -> float:
        op = node.op_type
        digits = [operand.digits for operand in operands]
        if op == "ConstantOfShape":
            return self._of_values(node.output[0], self._graph.fill_of(node)).digits
        if op in _OF_ORDER_ONE | operators.MEASURING | operators.COMPARING:
            return 0
        source = node.input[0] if node.input else ""
        if op in ("Cast", "CastLike") and source in self._graph.from_values:
            is_wide = self._graph.types.get(source) in operators.WIDE_INTEGERS
            # The scale of a quantised product brings it back to its operands' size.
            producer = self._graph.producers.get(source)
            if producer and producer.op_type.endswith("Integer"):
                return 0
            return _DIGITS_OF_AN_INTEGER if is_wide else digits[0]
        if op in _MULTIPLYING:
            return max(sum(digits[:2]), *digits)
        if op == "Div":
            return self._digits_of_quotient(node, *digits)
        if op == "Pow":
            return digits[0] * max(self._graph.exponent(node) or 1, 0)
        if op == "Sqrt":
            return digits[0] / 2
        if op == "ReduceSumSquare":
            return digits[0] * 2
        if op in ("Exp", "Sinh", "Cosh", "Reciprocal", "ReduceProd"):
            return math.log10(np.finfo(np.float32).max)
        return max(digits, default=0)

    def _digits_of_quotient(self, node: NodeProto, above: float, below: float) -> float:
        values = self._graph.constant(node.input[1])
        if values is None or not values.size:
            # A tensor that is divided by a variable one is usually being normalised.
            return max(above - below, 0)
        smallest = float(np.abs(values).min())
        return above - math.log10(smallest) if 0 < smallest < 1 / _ORDINARY else above
