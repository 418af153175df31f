"""Tiny language models of one layer, in the forms that Optimum exports.

Their tokens are bytes. They write lowercase letters that depend on all earlier tokens,
and never end by themselves. But after a byte of `SCRIPT` they go on with its next one,
and end after its last.
"""

import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from tokenizers import Tokenizer, decoders, models

from tests.support import graphs, hub
from tests.support.graphs import longs, tensor

START, END, VOCABULARY, POSITIONS = 256, 257, 258, 2048
SCRIPT = "!é日🙂 X.Y"
HEADS, KV_HEADS, HEAD, WIDTH = 4, 2, 4, 16
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{% endfor %}"
    "{{ end }}"
)


def weights(name, *shape):
    return np.random.default_rng(list(name.encode())).normal(size=shape).astype("f")


def _next_token_bias():
    bias = np.full((VOCABULARY, VOCABULARY), -100, np.float32)
    bias[:, ord("a") : ord("z") + 1] = weights("pairs", VOCABULARY, 26) * 2
    for token, following in itertools.pairwise([*SCRIPT.encode(), END]):
        bias[token, following] = 100
    return bias


class Writer:
    """An operand that is no name becomes a constant."""

    def __init__(self, prefix=""):
        self.nodes, self.constants = [], {}
        self._names = (f"{prefix}t{number}" for number in itertools.count())

    def op(self, kind, *operands, name=None, **attributes):
        inputs = [o if isinstance(o, str) else next(self._names) for o in operands]
        for given, operand in zip(inputs, operands, strict=True):
            if given is not operand:
                is_float = isinstance(operand, float)
                self.constants[given] = np.asarray(operand, "f" if is_float else None)
        name = name or next(self._names)
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def heads(self, x, name, count):
        projected = self.op("MatMul", x, weights(name, WIDTH, count * HEAD) / 3)
        split = self.op("Reshape", projected, [0, 0, count, HEAD])
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def repeated(self, x, head=HEAD):
        """Each head of keys or values serves several heads of queries."""
        rows, length = (self.size(x, longs(axis)) for axis in (0, 2))
        sizes = rows, [KV_HEADS], [HEADS // KV_HEADS], length, [head]
        wide = self.op(
            "Expand", self.op("Unsqueeze", x, [2]), self.op("Concat", *sizes, axis=0)
        )
        return self.op("Reshape", wide, [0, HEADS, -1, head])

    def attend(self, x, keys, values, bias):
        op = self.op
        turned = op("Transpose", self.repeated(keys), perm=[0, 1, 3, 2])
        scores = op("MatMul", self.heads(x, "queries", HEADS), op("Mul", turned, 0.5))
        weights = op("Softmax", op("Add", scores, bias), axis=-1)
        weights = op("Where", op("IsNaN", weights), 0.0, weights)
        mixed = op("MatMul", weights, self.repeated(values))
        joined = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        return op("Add", op("Mul", x, 0.5), op("Mul", joined, 3.0))

    def distances(self, keys):
        """How many places each key lies before each of the new tokens."""
        total, count = self.size(keys, 2), self.size("input_ids", 1)
        rows = self.op("Range", self.op("Sub", total, count), total, 1)
        return self.op(
            "Sub", self.op("Unsqueeze", rows, [1]), self.op("Range", 0, total, 1)
        )

    def hide(self, is_visible):
        return self.op("Where", is_visible, 0.0, -1e9)

    def padding(self, mask):
        visible = self.op("Cast", mask, to=TensorProto.BOOL)
        return self.op("Unsqueeze", self.hide(visible), [1, 2])

    def embed(self):
        return self.op("Gather", weights("words", VOCABULARY, WIDTH), "input_ids")

    def logits(self, x, name="logits"):
        free = self.op("MatMul", x, weights("head", WIDTH, VOCABULARY) / 4)
        bias = self.op("Gather", _next_token_bias(), "input_ids")
        return self.op("Add", free, bias, name=name)

    def model(self, inputs, outputs):
        outputs = [tensor(name, shape=None) for name in outputs]
        return graphs.model(self.nodes, inputs, outputs, **self.constants)


def ids(name, length="t"):
    return tensor(name, "INT64", ["n", length])


def decoder_only(masks=True, is_turned=False, has_cache=True, forgets=False):
    """A turned cache has its tokens on its first axis. One that `forgets` is wrong."""
    w = Writer()
    op, inputs = w.op, [ids("input_ids"), ids("attention_mask", "all")]
    inputs.append(ids("position_ids"))
    places = op("Gather", weights("places", POSITIONS, WIDTH), "position_ids")
    x, outputs, cached = op("Add", w.embed(), places), ["logits"], []
    for part in ("key", "value"):
        new, past = w.heads(x, part, KV_HEADS), f"past_key_values.0.{part}"
        if has_cache:
            shape = ["p", "n", KV_HEADS] if is_turned else ["n", KV_HEADS, "p"]
            inputs.append(tensor(past, shape=[*shape, HEAD]))
            old = op("Transpose", past, perm=[1, 2, 0, 3]) if is_turned else past
            new = op("Concat", op("Mul", old, 0.0) if forgets else old, new, axis=2)
            order = [2, 0, 1, 3] if is_turned else None
            kind = "Transpose" if is_turned else "Identity"
            outputs.append(op(kind, new, name=f"present.0.{part}", perm=order))
        cached.append(new)
    bias = w.hide(op("GreaterOrEqual", w.distances(cached[0]), 0))
    if masks:
        bias = op("Add", bias, w.padding("attention_mask"))
    w.logits(w.attend(x, *cached, bias))
    return w.model(inputs, outputs)


def _encoder():
    w = Writer()
    order = w.op("Range", 0, w.size("input_ids", 1), 1)
    places = w.op("Gather", weights("places", POSITIONS, WIDTH), order)
    w.op("Add", w.embed(), places, name="last_hidden_state")
    return w.model([ids("input_ids"), ids("attention_mask")], ["last_hidden_state"])


def _decoder(has_cache, prefix=""):
    """Like T5's, it knows only distances, and has no mask for its own tokens."""
    w = Writer(prefix)
    op, x = w.op, w.embed()
    inputs = [ids("input_ids"), ids("encoder_attention_mask", "s")]
    if not has_cache:
        inputs.append(tensor("encoder_hidden_states", shape=["n", "s", WIDTH]))
    outputs, own, crossed = [f"{prefix}logits"], [], []
    for side, found in (("decoder", own), ("encoder", crossed)):
        for part in ("key", "value"):
            past, is_own = f"past_key_values.0.{side}.{part}", side == "decoder"
            if has_cache:
                inputs.append(tensor(past, shape=["n", KV_HEADS, side, HEAD]))
            if has_cache and not is_own:
                new = past
            else:
                new = w.heads(x if is_own else "encoder_hidden_states", part, KV_HEADS)
                new = op("Concat", past, new, axis=2) if has_cache else new
            found.append(new)
            outputs.append(op("Identity", new, name=f"{prefix}present.0.{side}.{part}"))
    distances = w.distances(own[0])
    slope = op("Mul", op("Cast", distances, to=TensorProto.FLOAT), -0.05)
    bias = op("Add", slope, w.hide(op("GreaterOrEqual", distances, 0)))
    x = w.attend(w.attend(x, *own, bias), *crossed, w.padding("encoder_attention_mask"))
    w.logits(x, outputs[0])
    return w.model(inputs, outputs)


def _merged_decoder():
    first, step = _decoder(False, "first."), _decoder(True, "step.")
    inputs = {v.name: v for half in (first, step) for v in half.graph.input}
    outputs = [value.name.removeprefix("step.") for value in step.graph.output]
    for half in (first, step):
        half.graph.ClearField("input")
    branches = {"then_branch": step.graph, "else_branch": first.graph}
    return graphs.model(
        [helper.make_node("If", ["use_cache_branch"], outputs, **branches)],
        [*inputs.values(), tensor("use_cache_branch", "BOOL", [1])],
        [tensor(name, shape=None) for name in outputs],
    )


def tokenizer():
    made = Tokenizer(
        models.BPE(
            {f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True
        )
    )
    made.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    made.add_special_tokens(["<s>", "</s>"])
    return made


def save_files(folder, **defaults):
    """The keywords go to generation_config.json."""
    ids = {"decoder_start_token_id": START, "eos_token_id": END}
    hub.write(
        folder,
        config={"max_position_embeddings": POSITIONS},
        generation_config=ids | defaults,
        tokenizer_config={"bos_token": "<s>", "chat_template": TEMPLATE},
    )
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def save_decoder_only(folder, **form):
    graphs.save(folder, decoder_only(**form))
    return save_files(folder)


def save_encoder_decoder(folder, is_merged=False):
    graphs.save(folder, _encoder(), "encoder_model.onnx")
    if is_merged:
        graphs.save(folder, _merged_decoder(), "decoder_model_merged.onnx")
    else:
        graphs.save(folder, _decoder(False), "decoder_model.onnx")
        graphs.save(folder, _decoder(True), "decoder_with_past_model.onnx")
    return save_files(folder)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def expected(prompt, count, has_encoder=False):
    """Greedy decoding on the CPU provider, which reads all tokens anew at each step."""
    source = longs(*prompt.encode())[None]
    tokens, feed = source[0].tolist(), {}
    decoder = session(_decoder(False) if has_encoder else decoder_only(has_cache=False))
    if has_encoder:
        tokens, mask = [START], np.ones_like(source)
        given = {"input_ids": source, "attention_mask": mask}
        feed["encoder_hidden_states"] = session(_encoder()).run(None, given)[0]
        feed["encoder_attention_mask"] = mask
    for _ in range(count):
        feed["input_ids"] = ids = longs(*tokens)[None]
        if not has_encoder:
            feed["attention_mask"] = np.ones_like(ids)
            feed["position_ids"] = np.arange(len(tokens))[None]
        tokens.append(int(decoder.run(None, feed)[0][0, -1].argmax()))
    return bytes(tokens[-count:]).decode()
