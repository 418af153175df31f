"""Tiny checkpoints in safetensors, and their logits by a plain NumPy decoder.

That decoder reads the weights by their names, and shares no code with the converter.
They have the tokens of `generators`.
"""

import json
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from mlserver_onnx_openvino.conversion.checkpoint.converter import CheckpointConverter
from tests.support import generators, hub
from tests.support.generators import POSITIONS, VOCABULARY, weights

LAYERS = 2
WIDTH = 64
INNER = 96
HEADS = 4
KV_HEADS = 2
HEAD = 32


@dataclass(frozen=True)
class Family:
    """`config` is what the file says, and the other fields are what that means."""

    name: str
    model_type: str
    config: dict = field(default_factory=dict)
    is_tied: bool = False
    biased: str = ""
    has_head_norms: bool = False
    is_gemma: bool = False
    is_packed: bool = False
    # These have a value for each layer. A base of 0 means no rotary embedding.
    windows: tuple = (POSITIONS, POSITIONS)
    bases: tuple = (100, 100)
    slowdowns: tuple = (1, 1)
    rotated: int = HEAD
    scale: float = HEAD**-0.5
    # The soft caps of the attention and of the logits.
    caps: tuple = (0, 0)


_LINEAR = {"rope_type": "linear", "factor": 4}
FAMILIES = {
    family.model_type: family
    for family in [
        Family("Llama", "llama", {"rope_scaling": _LINEAR}, slowdowns=(4, 4)),
        Family(
            "SmolLM3",
            "smollm3",
            {"no_rope_layers": [1, 0]},
            is_tied=True,
            bases=(100, 0),
        ),
        Family("Mistral", "mistral", {"sliding_window": 24}, windows=(24, 24)),
        Family("Qwen2", "qwen2", {"sliding_window": 24}, biased="qkv"),
        Family(
            "Qwen3",
            "qwen3",
            {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 50}},
            is_tied=True,
            has_head_norms=True,
            bases=(50, 50),
        ),
        Family(
            "Phi3", "phi3", {"partial_rotary_factor": 0.5}, is_packed=True, rotated=16
        ),
        Family(
            "Gemma2",
            "gemma2",
            {"sliding_window": 24, "attn_logit_softcapping": 0.5},
            is_tied=True,
            is_gemma=True,
            windows=(24, POSITIONS),
            scale=1 / 16,
            caps=(0.5, 30),
        ),
        Family(
            "Gemma3",
            "gemma3_text",
            {
                "sliding_window": 24,
                "sliding_window_pattern": 2,
                "query_pre_attn_scalar": 25,
                "rope_local_base_freq": 30,
                "rope_scaling": _LINEAR,
            },
            is_tied=True,
            has_head_norms=True,
            is_gemma=True,
            windows=(24, POSITIONS),
            bases=(30, 100),
            slowdowns=(1, 4),
            scale=0.2,
        ),
    ]
}
LLAMA = FAMILIES["llama"]


def config_of(family=LLAMA, **changes):
    return {
        "architectures": [f"{family.name}ForCausalLM"],
        "model_type": family.model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "max_position_embeddings": POSITIONS,
        "rms_norm_eps": 1e-6,
        "rope_theta": 100,
        "torch_dtype": "bfloat16",
        **family.config,
        **changes,
    }


def tensors_of(family=LLAMA):
    """Their values are exact in bf16 and in f16."""
    shapes = {
        "model.embed_tokens.weight": (VOCABULARY, WIDTH),
        "model.norm.weight": (WIDTH,),
    }
    if not family.is_tied:
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    rows = {"q": HEADS * HEAD, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD}
    layer = {f"self_attn.{x}_proj.weight": (n, WIDTH) for x, n in rows.items()}
    layer |= {f"mlp.{x}_proj.weight": (INNER, WIDTH) for x in ("gate", "up")}
    if family.is_packed:
        layer = {
            "self_attn.qkv_proj.weight": (sum(rows.values()), WIDTH),
            "mlp.gate_up_proj.weight": (2 * INNER, WIDTH),
        }
    layer["self_attn.o_proj.weight"] = (WIDTH, HEADS * HEAD)
    layer["mlp.down_proj.weight"] = (WIDTH, INNER)
    layer |= {f"self_attn.{x}_proj.bias": (rows[x],) for x in family.biased}
    norms = ["input", "post_attention"]
    if family.is_gemma:
        norms += ["pre_feedforward", "post_feedforward"]
    layer |= {f"{norm}_layernorm.weight": (WIDTH,) for norm in norms}
    if family.has_head_norms:
        layer |= {f"self_attn.{x}_norm.weight": (HEAD,) for x in "qk"}
    for number in range(LAYERS):
        shapes |= {f"model.layers.{number}.{n}": shape for n, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        values = np.rint(weights(name, *shape) * 16) / 128
        is_gain = "norm" in name and not family.is_gemma
        tensors[name] = values + 1 if is_gain else values
    return tensors


def save(
    folder, family=LLAMA, tensors=None, dtype=ml_dtypes.bfloat16, shards=1, **config
):
    folder.mkdir(parents=True, exist_ok=True)
    generators.save_files(folder)
    hub.write(folder, config=config_of(family, **config))
    tensors = {n: t.astype(dtype) for n, t in (tensors or tensors_of(family)).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    return folder


def converted(folder, bits=None, family=LLAMA, **options):
    """Returns a folder that can be served."""
    CheckpointConverter(save(folder, family, **options)).convert(bits, folder)
    return folder


def logits(family, tokens):
    """Returns those of all positions."""
    tensors = {name: each.astype(float) for name, each in tensors_of(family).items()}
    table = tensors["model.embed_tokens.weight"]
    x = table[list(tokens)] * (WIDTH**0.5 if family.is_gemma else 1)
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}."
        own = {name.removeprefix(prefix): each for name, each in tensors.items()}

        def norm(x, name, own=own):
            return _norm(family, x, own[f"{name}_layernorm.weight"])

        attended = _attention(family, own, layer, norm(x, "input"))
        if family.is_gemma:
            x = x + norm(attended, "post_attention")
            x = x + norm(
                _mlp(family, own, norm(x, "pre_feedforward")), "post_feedforward"
            )
        else:
            x = x + attended
            x = x + _mlp(family, own, norm(x, "post_attention"))
    x = _norm(family, x, tensors["model.norm.weight"])
    return _capped(x @ tensors.get("lm_head.weight", table).T, family.caps[1])


def _norm(family, x, gain):
    scaled = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return scaled * (gain + 1 if family.is_gemma else gain)


def _capped(x, cap):
    return np.tanh(x / cap) * cap if cap else x


def _linear(own, name, x):
    return x @ own[f"{name}_proj.weight"].T + own.get(f"{name}_proj.bias", 0)


def _mlp(family, own, x):
    if family.is_packed:
        gate, up = np.split(_linear(own, "mlp.gate_up", x), 2, -1)
    else:
        gate, up = (_linear(own, f"mlp.{name}", x) for name in ("gate", "up"))
    if family.is_gemma:
        share = (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
    else:
        share = 1 / (1 + np.exp(-gate))
    return _linear(own, "mlp.down", gate * share * up)


def _attention(family, own, layer, x):
    names = ["qkv"] if family.is_packed else "qkv"
    packed = np.hstack([_linear(own, f"self_attn.{name}", x) for name in names])
    heads = packed.reshape(len(x), -1, HEAD).swapaxes(0, 1)
    queries, keys, values = np.split(heads, [HEADS, HEADS + KV_HEADS])
    if family.has_head_norms:
        queries = _norm(family, queries, own["self_attn.q_norm.weight"])
        keys = _norm(family, keys, own["self_attn.k_norm.weight"])
    queries, keys = (_rotated(family, layer, each) for each in (queries, keys))
    keys, values = (each.repeat(HEADS // KV_HEADS, 0) for each in (keys, values))
    scores = _capped(queries @ keys.swapaxes(1, 2) * family.scale, family.caps[0])
    distances = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    shares = np.exp(scores) * ((distances >= 0) & (distances < family.windows[layer]))
    mixed = shares / shares.sum(-1, keepdims=True) @ values
    return _linear(own, "self_attn.o", mixed.swapaxes(0, 1).reshape(len(x), -1))


def _rotated(family, layer, x):
    if not family.bases[layer]:
        return x
    half = family.rotated // 2
    rates = family.bases[layer] ** -(np.arange(half) / half) / family.slowdowns[layer]
    pairs = x[..., :half] + 1j * x[..., half : 2 * half]
    pairs = pairs * np.exp(1j * np.outer(np.arange(x.shape[1]), rates))
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], -1)
