"""Tiny decoders of two layers, with the nodes that Optimum exports for each family.

They have the tokens of `generators`, and write lowercase letters.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from tests.support import generators, graphs
from tests.support.generators import POSITIONS, VOCABULARY, Writer, ids, weights
from tests.support.graphs import longs, tensor

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD = 2, 64, 4, 2, 32
TOKEN_BYTES = LAYERS * 2 * KV_HEADS * HEAD * 4
_END = 2**62


@dataclass(frozen=True)
class Family:
    has_biases: bool = False
    # Each head is normed "before" or "after" the heads' axis moves forward.
    head_norm: str = ""
    # The first layer attends to only so many tokens.
    window: int = 0
    soft_cap: float = 0.0
    rotary: int = HEAD
    # Q, K and V are slices of one product.
    is_packed: bool = False
    takes_positions: bool = True
    # The first layer skips the token at this distance, which nothing fuses.
    gap: int = 0


FAMILIES = {
    "llama": Family(),
    "qwen2": Family(has_biases=True),
    "qwen3": Family(head_norm="before"),
    "mistral": Family(window=24),
    "gemma2": Family(window=200, soft_cap=3.0, takes_positions=False),
    "gemma3": Family(head_norm="after", window=24, takes_positions=False),
    "phi": Family(has_biases=True, rotary=16),
    "phi3": Family(is_packed=True),
}


class _Llama(Writer):
    def __init__(self, family):
        super().__init__()
        self.family, op = family, self.op
        cached = self.size("past_key_values.0.key", 2)
        total = op("Add", cached, self.size("input_ids", 1))
        self.new, self.all = op("Range", cached, total, 1), op("Range", 0, total, 1)
        places = (
            "position_ids" if family.takes_positions else op("Unsqueeze", self.new, [0])
        )
        rates = (100.0 ** -np.linspace(0, 1, family.rotary // 2)).astype("f")
        floats = op("Cast", op("Unsqueeze", places, [2]), to=TensorProto.FLOAT)
        angles = op("Concat", *[op("Mul", floats, rates)] * 2, axis=-1)
        self.tables = op("Cos", angles), op("Sin", angles)

    def linear(self, x, name, rows, columns, has_bias=False):
        y = self.op("MatMul", x, weights(name, rows, columns) / rows**0.5)
        return self.op("Add", weights(name, columns) / 4, y) if has_bias else y

    def norm(self, x, name, width=WIDTH):
        op = self.op
        x = op("Cast", x, to=TensorProto.FLOAT)
        mean = op("ReduceMean", op("Pow", x, 2.0), [-1])
        scaled = op("Mul", x, op("Div", 1.0, op("Sqrt", op("Add", mean, 1e-6))))
        return op("Mul", 1 + weights(name, width) / 8, scaled)

    def cut(self, x, start, stop, axis=3):
        return self.op("Slice", x, [start], [stop], [axis])

    def split_heads(self, x, name, count, is_rotated):
        op, norm, size = self.op, self.family.head_norm * is_rotated, self.family.rotary
        x = op("Reshape", x, [0, 0, count, HEAD])
        x = self.norm(x, name, HEAD) if norm == "before" else x
        x = op("Transpose", x, perm=[0, 2, 1, 3])
        x = self.norm(x, name, HEAD) if norm == "after" else x
        if not is_rotated:
            return x
        part = self.cut(x, 0, size) if size < HEAD else x
        low, high = self.cut(part, 0, size // 2), self.cut(part, size // 2, _END)
        cos, sin = (op("Unsqueeze", table, [1]) for table in self.tables)
        swapped = op("Concat", op("Neg", high), low, axis=-1)
        turned = op("Add", op("Mul", part, cos), op("Mul", swapped, sin))
        rest = [self.cut(x, size, _END)] * (size < HEAD)
        return op("Concat", turned, *rest, axis=-1) if rest else turned

    def mask(self, layer):
        op, family = self.op, self.family
        rows = op("Unsqueeze", self.new, [1])
        distances = op("Sub", rows, self.all)
        is_seen = op("GreaterOrEqual", distances, 0)
        if family.window and not layer:
            is_seen = op("And", is_seen, op("Less", distances, family.window))
        if family.gap and not layer:
            is_seen = op("And", is_seen, op("Not", op("Equal", distances, family.gap)))
        given = op("Cast", "attention_mask", to=TensorProto.BOOL)
        is_seen = op("And", is_seen, op("Unsqueeze", given, [1, 2]))
        return op("Where", is_seen, 0.0, -np.inf)

    def attention(self, x, layer):
        op, family, name = self.op, self.family, f"{layer}.attention"
        counts = {"query": HEADS, "key": KV_HEADS, "value": KV_HEADS}
        if family.is_packed:
            ends = np.cumsum([0, *counts.values()]) * HEAD
            packed = self.linear(x, name, WIDTH, ends[-1])
            flat = [self.cut(packed, *ends[i : i + 2], axis=2) for i in range(3)]
        else:
            flat = [
                self.linear(x, name + part, WIDTH, count * HEAD, family.has_biases)
                for part, count in counts.items()
            ]
        queries, *new = (
            self.split_heads(x, name + part, count, part != "value")
            for x, (part, count) in zip(flat, counts.items(), strict=True)
        )
        keys, values = (
            self.repeated(
                op(
                    "Concat",
                    f"past_key_values.{layer}.{part}",
                    entries,
                    axis=-2,
                    name=f"present.{layer}.{part}",
                ),
                HEAD,
            )
            for part, entries in zip(("key", "value"), new, strict=True)
        )
        turned = op("Transpose", keys, perm=[0, 1, 3, 2])
        scores = op("MatMul", op("Mul", queries, 0.5), op("Mul", turned, 0.6))
        if cap := family.soft_cap:
            scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
        shares = op("Softmax", op("Add", scores, self.mask(layer)), axis=-1)
        mixed = op("MatMul", op("Where", op("IsNaN", shares), 0.0, shares), values)
        joined = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self.linear(joined, name, HEADS * HEAD, WIDTH)


def _interface(has_positions):
    parts = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    inputs = [ids("input_ids"), ids("attention_mask", "all")]
    inputs += [ids("position_ids")] * has_positions
    shape = ["n", KV_HEADS, "p", HEAD]
    inputs += (tensor(f"past_key_values.{part}", shape=shape) for part in parts)
    return inputs, ["logits", *(f"present.{part}" for part in parts)]


def _letters(w, x, table):
    bias = np.full(VOCABULARY, -100, np.float32)
    bias[ord("a") : ord("z") + 1] = 0
    w.op("Add", w.op("MatMul", w.norm(x, "last"), table.T.copy()), bias, name="logits")


def _fused_attention(w, x, layer):
    """As onnxruntime-genai's builder writes it: the mask gives the lengths."""
    op, parts = w.op, [f"{layer}.{part}" for part in ("key", "value")]
    total = op("ReduceSum", "attention_mask", [1])
    lengths = op("Sub", total, 1), w.size("attention_mask", 1)
    angles = np.outer(np.arange(POSITIONS), 100.0 ** -np.linspace(0, 1, HEAD // 2))
    result = op(
        "GroupQueryAttention",
        w.linear(x, f"{layer}.attention", WIDTH, (HEADS + 2 * KV_HEADS) * HEAD),
        *("", "", *(f"past_key_values.{part}" for part in parts)),
        *(op("Cast", each, to=TensorProto.INT32) for each in lengths),
        *(function(angles).astype("f") for function in (np.cos, np.sin)),
        domain="com.microsoft",
        num_heads=HEADS,
        kv_num_heads=KV_HEADS,
        do_rotary=1,
    )
    w.nodes[-1].output.extend(f"present.{part}" for part in parts)
    return w.linear(result, f"{layer}.attention", HEADS * HEAD, WIDTH)


def decoder(family=FAMILIES["llama"], is_fused=False):
    w, table = _Llama(family), weights("words", VOCABULARY, WIDTH) / 4
    op, attention = w.op, _fused_attention if is_fused else _Llama.attention
    x = op("Gather", table, "input_ids")
    for layer in range(LAYERS):
        x = op("Add", x, attention(w, w.norm(x, f"{layer}.a"), layer))
        y = w.norm(x, f"{layer}.b")
        gate, up = (w.linear(y, f"{layer}.{n}", WIDTH, 96) for n in ("gate", "up"))
        y = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, w.linear(y, f"{layer}.down", 96, WIDTH))
    _letters(w, x, table)
    model = w.model(*_interface(family.takes_positions))
    model.opset_import.extend([helper.make_opsetid("com.microsoft", 1)] * is_fused)
    return model


def save(folder, model=None):
    graphs.save(folder, model or decoder())
    return generators.save_files(folder)


def logits(model, tokens):
    """Those of all positions, from one run of the untouched graph without a cache."""
    session, shape = generators.session(model), (1, KV_HEADS, 0, HEAD)
    given = {
        "input_ids": longs(*tokens)[None],
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
    }
    feed = {v.name: given.get(v.name, np.zeros(shape, "f")) for v in model.graph.input}
    return session.run(["logits"], feed)[0][0]


def is_greedy(model, prompt, text):
    """Whether each letter of the text is the most likely one after all before it."""
    best = logits(model, (prompt + text).encode()).argmax(-1)
    return bool(text) and bytes(best[len(prompt) - 1 : -1].tolist()) == text.encode()
