"""Says which weights a config calls for, and checks that a checkpoint has those."""

import math
from collections.abc import Mapping

import numpy as np

from ...core.errors import LoadError
from ...core.tensors import listed
from ..matrix import Matrix
from .errors import Unsupported
from .families import DecoderConfig, Gemma
from .tensors import StoredTensor

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
Shapes = dict[str, tuple[int, ...]]


def weight_shapes(config: DecoderConfig) -> Shapes:
    width = config.hidden_size
    shapes: Shapes = {EMBEDDINGS: (config.vocab_size, width), FINAL_NORM: (width,)}
    if not config.tie_word_embeddings:
        shapes[HEAD] = shapes[EMBEDDINGS]
    in_layer = _layer_shapes(config)
    for layer in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{layer}.{n}": shape for n, shape in in_layer.items()}
    return shapes


def parameter_count(config: DecoderConfig) -> int:
    return sum(map(math.prod, weight_shapes(config).values()))


def converted_bytes(config: DecoderConfig, bits: int | None) -> int:
    """Estimates the size of the converted weights."""
    if not bits:
        return 4 * parameter_count(config)
    table = config.vocab_size * config.hidden_size
    tables = 1 if config.tie_word_embeddings else 2
    in_layers = parameter_count(config) - tables * table
    # The embeddings and a matrix of 4 bits have a float for each block of 32 weights.
    return int(in_layers * (1 if bits == 8 else 0.625) + table * (1 + 1.125))


def check_weights(config: DecoderConfig, tensors: Mapping[str, StoredTensor]) -> None:
    """No weight may be made up, and none may be left out."""
    shapes = weight_shapes(config)
    # Older checkpoints hold the rotary frequencies, which the config gives too.
    names = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}
    if unknown := sorted(names - shapes.keys() - {HEAD}):
        raise Unsupported(f"it has the unknown weights {listed(unknown[:3])}")
    if missing := sorted(shapes.keys() - names):
        raise LoadError(
            f"its checkpoint lacks {len(missing)} weights of {config.architecture}: "
            f"{listed(missing[:3])}"
        )
    for name in sorted(names):
        expected = shapes.get(name, shapes[EMBEDDINGS])
        if tensors[name].shape != expected:
            raise LoadError(
                f"the weight {name!r}: config.json calls for the shape "
                f"{list(expected)}, got {list(tensors[name].shape)}"
            )
    if HEAD in names - shapes.keys() and not _equal(tensors[HEAD], tensors[EMBEDDINGS]):
        raise LoadError(
            f"config.json ties {HEAD!r} to the embeddings, but the checkpoint has "
            "other values for it. To use those, set tie_word_embeddings to false"
        )


def _layer_shapes(config: DecoderConfig) -> Shapes:
    width = config.hidden_size
    inner = config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.cached_heads * config.head_size
    matrices = {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)}
    if config.is_packed:
        matrices["self_attn.qkv_proj"] = (queries + 2 * keys, width)
        matrices["mlp.gate_up_proj"] = (2 * inner, width)
    else:
        matrices["self_attn.q_proj"] = (queries, width)
        matrices["self_attn.k_proj"] = (keys, width)
        matrices["self_attn.v_proj"] = (keys, width)
        matrices["mlp.gate_proj"] = (inner, width)
        matrices["mlp.up_proj"] = (inner, width)
    shapes: Shapes = {}
    for name, shape in matrices.items():
        shapes[f"{name}.weight"] = shape
        if config.has_bias(name):
            shapes[f"{name}.bias"] = shape[:1]
    norms = ["input", "post_attention"]
    if isinstance(config, Gemma):
        norms += ["pre_feedforward", "post_feedforward"]
    shapes |= {f"{name}_layernorm.weight": (width,) for name in norms}
    if config.has_head_norms:
        shapes |= {f"self_attn.{x}_norm.weight": (config.head_size,) for x in "qk"}
    return shapes


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    pairs = zip(Matrix(first).strips(), Matrix(second).strips(), strict=True)
    return first.shape == second.shape and all(np.array_equal(*pair) for pair in pairs)
