"""What a random graph should answer, and how far rounding may move each value.

It shares no code with the product. It runs the untouched graph on the CPU provider, one
node at a time, so that it can refuse a division by zero and add noise between nodes.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .node_tests import CPU, open_bare

TRIALS = 200
EPSILON = float(np.finfo(np.float32).eps)
RELATIVE, ABSOLUTE = 1e-3, 1e-5


def names(text):
    return set(text.split())


# Their result is rounded once, so it is exact whenever it can be.
ARITHMETIC = names("Add Sub Mul Div Sqrt Reciprocal")
# Providers sum in different orders, which is as if each term had been rounded.
SUMMING = names(
    "MatMul Gemm Conv ConvTranspose CumSum AveragePool GlobalAveragePool Resize "
    "Softmax LogSoftmax LayerNormalization BatchNormalization InstanceNormalization "
    "LpNormalization ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceSumSquare"
)
# Providers approximate these, to within a few millionths.
APPROXIMATED = names(
    "Sigmoid Tanh Erf Gelu Mish Elu Selu Sin Cos HardSigmoid HardSwish Log LogSoftmax"
)
ROUNDED = names("Exp Pow Softplus Softsign Atan LeakyRelu PRelu")
UNSAFE_WHEN_EMPTY = names(
    "ArgMax ArgMin TopK OneHot LpNormalization InstanceNormalization ConvTranspose"
)


class Invalid(Exception):
    """The graph has no answer to the request."""


class Undefined(Invalid):
    """The bare CPU provider cannot be asked. The edge search covers such requests."""


class Oracle:
    def __init__(self, model):
        self._model, self._sessions = model, {}
        self._constants = {
            t.name: numpy_helper.to_array(t) for t in model.graph.initializer
        }

    def answer(self, inputs, noise=None):
        tensors = self._constants | inputs
        for node in self._model.graph.node:
            operands = {name: tensors[name] for name in node.input}
            op = node.op_type
            if noise and op in SUMMING:
                operands |= {node.input[0]: shaken(operands[node.input[0]], noise)}
            results = self._run(node, operands)
            if noise and op in ARITHMETIC | SUMMING | APPROXIMATED | ROUNDED:
                slack = hidden_terms(op, operands[node.input[0]])
                results = [blurred(array, op, slack, noise) for array in results]
            tensors |= zip(node.output, results, strict=True)
        return {value.name: tensors[value.name] for value in self._model.graph.output}

    def _run(self, node, operands):
        if node.op_type in UNSAFE_WHEN_EMPTY and not operands[node.input[0]].size:
            raise Undefined
        if node.op_type == "Pad" and node.attribute[0].s == b"reflect":
            data, pads = operands.values()
            kept = data.shape + pads.reshape(2, -1).clip(max=0).sum(0)
            if ((pads > 0) & (pads >= np.tile(kept, 2))).any():
                raise Invalid
        if node.op_type in ("Div", "Mod"):
            dividend, divisor = (operands[name] for name in node.input)
            if divisor.dtype.kind == "i" and (
                not divisor.all()
                or (
                    (divisor == -1).any()
                    and (dividend == np.iinfo(divisor.dtype).min).any()
                )
            ):
                raise Invalid
        try:
            if node.output[0] not in self._sessions:
                self._sessions[node.output[0]] = self._open(node, operands)
            return self._sessions[node.output[0]].run(None, operands)
        except Exception as error:
            raise Invalid from error

    def _open(self, node, operands):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(a.dtype), None
            )
            for name, a in operands.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        alone = helper.make_model(
            helper.make_graph([node], "one", inputs, outputs),
            opset_imports=self._model.opset_import,
            ir_version=self._model.ir_version,
        )
        return open_bare(alone, CPU)

    def fault(self, inputs, got):
        """How `got` is wrong, or None if it is right to within rounding."""
        try:
            expected = self.answer(inputs)
        except Undefined:
            return None
        except Invalid:
            return "an invalid request was answered"
        excess = {name: distance(array, got[name]) for name, array in expected.items()}
        for seed in range(TRIALS):
            if not any(np.any(found) for found in excess.values()):
                return None
            try:
                other = self.answer(inputs, np.random.default_rng(seed))
            except Invalid:
                continue
            for name, array in expected.items():
                moved = distance(array, other[name], exactly=True)
                excess[name] = np.where(moved >= excess[name] / 4, 0, excess[name])
        for name, found in excess.items():
            if (
                np.ndim(found) == 0
                and found
                and got[name].shape != expected[name].shape
            ):
                return f"{name} has shape {got[name].shape}, not {expected[name].shape}"
            if np.any(found):
                at = np.argmax(found)
                return f"{name} has {got[name].flat[at]} for {expected[name].flat[at]}"
        return None


def distance(expected, got, exactly=False):
    """Between each pair of values. Unless `exactly`, zero for those that are close."""
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return np.inf
    if expected.dtype.kind != "f":
        return np.where(expected == got, 0, np.inf)
    bounds = (0, 0) if exactly else (RELATIVE, ABSOLUTE)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(
            np.abs(got.astype(float) - expected), nan=np.inf, posinf=np.inf
        )
        return np.where(np.isclose(got, expected, *bounds, equal_nan=True), 0, gap)


def shaken(array, noise):
    if array.dtype != np.float32:
        return array
    with np.errstate(all="ignore"):
        return np.asarray(
            array * (1 + noise.uniform(-4, 4, array.shape) * EPSILON), np.float32
        )


def hidden_terms(op, data):
    """The size of terms that cancel inside the operator, whatever its result is."""
    if op in APPROXIMATED:
        return 1
    if op == "Resize":
        # A weight that should be zero may be a rounding error.
        return np.abs(data).max(initial=0)
    if op == "InstanceNormalization":
        axes = tuple(range(2, data.ndim))
        spread = np.sqrt(data.astype(float).var(axes, keepdims=True) + 1e-5)
        return np.abs(data) / spread
    return 0


def blurred(array, op, slack, noise):
    if array.dtype != np.float32:
        return array
    moved = shaken(array, noise)
    if np.any(slack):
        return np.asarray(
            moved + noise.uniform(-4, 4, array.shape) * EPSILON * slack, np.float32
        )
    if op in ARITHMETIC:
        # A result whose last byte is zero was, all but surely, not rounded.
        return np.where(array.view(np.uint32) & 0xFF, moved, array)
    return moved
