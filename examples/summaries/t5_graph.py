"""T5's encoder and its decoding loop, written out as one ONNX graph.

Inputs, all UINT32: `input_ids` [n, tokens], and `sequence_length`, `max_output_len` and
`runtime_top_k`, each [n, 1]. A top k of 1 is greedy; more samples among that many.
Outputs, both INT32: `output_ids` [n, 1, longest max_output_len], padded with zeros, and
`output_length` [n, 1]. No more than 1024 tokens are generated.
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BOOL, FLOAT = TensorProto.BOOL, TensorProto.FLOAT
INT32, INT64 = TensorProto.INT32, TensorProto.INT64
MOST_TOKENS = 1024
# Beyond this distance, T5 tells positions apart no further.
FARTHEST = 128
CONTROLS = ("sequence_length", "max_output_len", "runtime_top_k")


class Writer:
    """Writes T5's layers as nodes. An operand that is not a name becomes a constant."""

    def __init__(self, config: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self.config, self.weights = config, weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"t{number}" for number in itertools.count())

    def constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, next(self._names)))
        return self.constants[-1].name

    def op(self, kind: str, *operands: Any, results: int = 1, **attributes: Any) -> Any:
        inputs = [o if isinstance(o, str) else self.constant(o) for o in operands]
        outputs = list(itertools.islice(self._names, results))
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0] if results == 1 else outputs

    def linear(self, x: str, name: str) -> str:
        return self.op("MatMul", x, self.weights[f"{name}.weight"].T)

    def norm(self, x: str, name: str) -> str:
        op, epsilon = self.op, self.config["layer_norm_epsilon"]
        power = op("ReduceMean", op("Mul", x, x), [-1])
        unit = op("Div", x, op("Sqrt", op("Add", power, epsilon)))
        return op("Mul", unit, self.weights[f"{name}.weight"])

    def heads(self, x: str, name: str) -> str:
        shape = [0, 0, self.config["num_heads"], self.config["d_kv"]]
        split = self.op("Reshape", self.linear(x, name), shape)
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def attend(self, x: str, keys: str, values: str, bias: str, name: str) -> str:
        op = self.op
        turned = op("Transpose", keys, perm=[0, 1, 3, 2])
        scores = op("Add", op("MatMul", self.heads(x, f"{name}.q"), turned), bias)
        mixed = op("MatMul", op("Softmax", scores), values)
        joined = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self.linear(joined, f"{name}.o")

    def feed_forward(self, x: str, name: str) -> str:
        normed = self.norm(x, f"{name}.layer_norm")
        hidden = self.op("Relu", self.linear(normed, f"{name}.DenseReluDense.wi"))
        return self.op("Add", x, self.linear(hidden, f"{name}.DenseReluDense.wo"))

    def position_bias(self, offsets: str, stack: str) -> str:
        """`offsets` holds each key's position less each query's."""
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        count = self.config["relative_attention_num_buckets"]
        table = self.weights[name][_buckets(count, both_ways=stack == "encoder")]
        row = self.op("Add", self.op("Clip", offsets, -FARTHEST, FARTHEST), FARTHEST)
        return self.op("Transpose", self.op("Gather", table, row), perm=[2, 0, 1])


def _buckets(count: int, both_ways: bool) -> np.ndarray:
    offsets = np.arange(-FARTHEST, FARTHEST + 1)
    count = count // 2 if both_ways else count
    distance = np.abs(offsets) if both_ways else np.maximum(-offsets, 0)
    exact = count // 2
    ratio = np.log(np.maximum(distance, 1).astype(np.float32) / exact)
    far = exact + (ratio / np.float32(np.log(FARTHEST / exact)) * exact).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far, count - 1))
    return bucket + (offsets > 0) * count * both_ways


def _encode(t5: Writer, words: str, lengths: str) -> tuple[str, str]:
    """The encoder's output, and the bias that hides its padding."""
    op, ids = t5.op, t5.op("Cast", "input_ids", to=INT64)
    positions = op("Range", 0, op("Gather", op("Shape", ids), 1), 1)
    padding = op("Where", op("Less", positions, lengths), 0.0, -1e9)
    padding = op("Unsqueeze", padding, [1, 2])
    offsets = op("Sub", positions, op("Unsqueeze", positions, [1]))
    bias = op("Add", t5.position_bias(offsets, "encoder"), padding)
    x = op("Gather", words, ids)
    for block in range(t5.config["num_layers"]):
        layer = f"encoder.block.{block}.layer"
        own, normed = f"{layer}.0.SelfAttention", t5.norm(x, f"{layer}.0.layer_norm")
        keys, values = (t5.heads(normed, f"{own}.{part}") for part in "kv")
        x = op("Add", x, t5.attend(normed, keys, values, bias, own))
        x = t5.feed_forward(x, f"{layer}.1")
    return t5.norm(x, "encoder.final_layer_norm"), padding


def _decode(
    t5: Writer, words: str, memory: list[list[str]], padding: str
) -> tuple[str, list[str]]:
    """One step: the scores of the next token, and the grown keys and values."""
    op, grown = t5.op, []
    offsets = op("Unsqueeze", op("Range", op("Neg", "step"), 1, 1), [0])
    bias, x = t5.position_bias(offsets, "decoder"), op("Gather", words, "token")
    for block, (keys, values) in enumerate(memory):
        layer = f"decoder.block.{block}.layer"
        own, normed = f"{layer}.0.SelfAttention", t5.norm(x, f"{layer}.0.layer_norm")
        grown += [
            op("Concat", f"{part}{block}", t5.heads(normed, f"{own}.{part}"), axis=2)
            for part in "kv"
        ]
        x = op("Add", x, t5.attend(normed, *grown[-2:], bias, own))
        normed, cross = (
            t5.norm(x, f"{layer}.1.layer_norm"),
            f"{layer}.1.EncDecAttention",
        )
        x = op("Add", x, t5.attend(normed, keys, values, padding, cross))
        x = t5.feed_forward(x, f"{layer}.2")
    x = op("Squeeze", t5.norm(x, "decoder.final_layer_norm"), [1])
    return op("Gemm", x, words, transB=1, alpha=t5.config["d_model"] ** -0.5), grown


def _choose(t5: Writer, scores: str, top_k: str) -> str:
    """Samples among each row's best: the largest score plus Gumbel noise."""
    op = t5.op
    widest = op("ReduceMax", top_k, keepdims=0)
    best, tokens = op("TopK", scores, op("Unsqueeze", widest, [0]), results=2)
    uniform = op("RandomUniformLike", best, low=1e-9, high=1 - 1e-6)
    noisy = op("Sub", best, op("Log", op("Neg", op("Log", uniform))))
    allowed = op("Where", op("Less", op("Range", 0, widest, 1), top_k), noisy, -1e9)
    return op("GatherElements", tokens, op("ArgMax", allowed, axis=1), axis=1)


def build(config: dict[str, Any], weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    t5, value = Writer(config, weights), helper.make_tensor_value_info
    op, words, blocks = (
        t5.op,
        t5.constant(weights["shared.weight"]),
        config["num_layers"],
    )
    lengths, limits, top_k = (op("Cast", name, to=INT64) for name in CONTROLS)
    limits = op("Min", limits, MOST_TOKENS)
    top_k = op("Clip", top_k, 1, config["vocab_size"])
    encoded, padding = _encode(t5, words, lengths)
    cross = "decoder.block.{}.layer.1.EncDecAttention.{}"
    memory = [
        [t5.heads(encoded, cross.format(b, p)) for p in "kv"] for b in range(blocks)
    ]

    outer, t5.nodes = t5.nodes, []
    scores, grown = _decode(t5, words, memory, padding)
    token = op("Where", "active", _choose(t5, scores, top_k), 0)
    count = op("Add", "count", op("Cast", "active", to=INT64))
    going = op("Not", op("Equal", token, config["eos_token_id"]))
    active = op("And", op("And", "active", going), op("Less", count, limits))
    anyone = op("ReduceMax", op("Cast", active, to=INT64), keepdims=0)
    kinds = {"go": BOOL, "token": INT64, "active": BOOL, "count": INT64, "said": INT64}
    kinds |= {f"{part}{block}": FLOAT for block in range(blocks) for part in "kv"}
    said = op("Concat", "said", token, axis=1)
    after = [op("Cast", anyone, to=BOOL), token, active, count, said, *grown]
    body = helper.make_graph(
        t5.nodes,
        "step",
        [
            value("step", INT64, []),
            *(value(n, kind, None) for n, kind in kinds.items()),
        ],
        [value(n, kind, None) for n, kind in zip(after, kinds.values(), strict=True)],
    )

    t5.nodes = outer
    zeros, longest = op("Mul", limits, 0), op("ReduceMax", limits, keepdims=0)
    start = [zeros, op("Greater", limits, 0), zeros, op("Slice", zeros, [0], [0], [1])]
    start += [op("Slice", memory[0][0], [0], [0], [2])] * len(grown)
    _, _, count, said, *_ = op(
        "Loop", longest, True, *start, body=body, results=len(start)
    )
    missing = op("Sub", longest, op("Shape", said, start=1))
    padded = op("Pad", said, op("Concat", [0, 0, 0], missing, axis=0))
    results = {"output_ids": op("Unsqueeze", padded, [1]), "output_length": count}
    for name, result in results.items():
        t5.nodes.append(helper.make_node("Cast", [result], [name], to=INT32))
    inputs = [value("input_ids", TensorProto.UINT32, ["n", "tokens"])]
    inputs += [value(name, TensorProto.UINT32, ["n", 1]) for name in CONTROLS]
    outputs = [
        value("output_ids", INT32, ["n", 1, "longest"]),
        value("output_length", INT32, ["n", 1]),
    ]
    graph = helper.make_graph(t5.nodes, "t5", inputs, outputs, t5.constants)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9
    )
