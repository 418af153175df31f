"""What the `config.json` of each family of decoders says, with transformers' defaults.

A class declares every key that it understands. Any other key could change the
answers, so it makes the checkpoint `Unsupported`.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from ...core.validation import describe_invalid
from .errors import Unsupported
from .rotary import AnyRotary, Rotary

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_LayerType = Literal["sliding_attention", "full_attention"]
_Positions = Annotated[int, Field(gt=1, le=1 << 21)]
# These keys are about training, sampling or other tools. They never reach the logits.
_IRRELEVANT = re.compile(
    r"model_type|architectures|auto_map|_?name_or_path|_?attn_implementation\w*"
    r"|(torch_)?dtype|transformers(_version|\.js_config)|unsloth_\w+|is_llama_config"
    r"|\w+_token_id|\w+_(dropout|pdrop)|initializer_range|pretraining_tp|use_cache"
    r"|cache_implementation|gradient_checkpointing|output_\w+|return_dict|id2label"
    r"|label2id|do_sample|temperature|top_[kp]|max_length|repetition_penalty"
)
# ONNX Runtime's attention rotates heads, and parts of them, of a multiple of this size.
_HEAD_MULTIPLE = 16


class DecoderConfig(BaseModel):
    """The keys that all families have."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    architecture: ClassVar[str]
    # Each head of the queries and the keys has a norm.
    has_head_norms: ClassVar[bool] = False
    # Q, K and V are one tensor in the checkpoint, and so are the gate and up matrices.
    is_packed: ClassVar[bool] = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Annotated[int, Field(gt=0, le=1024)]
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: _Positions
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000
    # transformers 5 has renamed the first of these, and moved `rope_theta` into it.
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_interleaved: Literal[False] = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def cached_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    def has_bias(self, projection: str) -> bool:
        """`projection` is a name within a layer, such as `self_attn.q_proj`."""
        return False

    def window(self, layer: int) -> int | None:
        """Returns how many tokens each attends to, or None for all."""
        return None

    def rotary(self, layer: int) -> Rotary | None:
        return self._rotary(self.rope_scaling or self.rope_parameters)

    def _rotary(self, section: Mapping[str, Any] | None, **defaults: Any) -> Rotary:
        values = {k: v for k, v in (section or {}).items() if v is not None}
        values.setdefault("rope_type", values.pop("type", "default"))
        usual = {
            "rope_theta": self.rope_theta,
            "max_position_embeddings": self.max_position_embeddings,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        try:
            return _ROTARY.validate_python(usual | defaults | values)
        except ValidationError as error:
            problem = describe_invalid(error, "rope_scaling")
            raise Unsupported(f"config.json: {problem}") from None


class _SiluConfig(DecoderConfig):
    hidden_act: Literal["silu"] = "silu"


class Llama(_SiluConfig):
    """SmolLM and SmolLM2 are of this family too."""

    architecture = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def has_bias(self, projection: str) -> bool:
        return self.mlp_bias if projection.startswith("mlp.") else self.attention_bias


class SmolLM3(Llama):
    architecture = "SmolLM3ForCausalLM"

    num_key_value_heads: PositiveInt | None = 4
    tie_word_embeddings: bool = True
    rope_theta: float = 2_000_000
    # Despite its name, this has a 1 for each layer that does have a rotary embedding.
    no_rope_layers: tuple[Literal[0, 1], ...] | None = None
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: Literal[False] = False
    max_window_layers: NonNegativeInt = 0
    layer_types: tuple[Literal["full_attention"], ...] | None = None

    def rotary(self, layer: int) -> Rotary | None:
        is_rotated = (layer + 1) % self.no_rope_layer_interval
        if self.no_rope_layers:
            is_rotated = self.no_rope_layers[layer]
        return super().rotary(layer) if is_rotated else None


class Mistral(_SiluConfig):
    architecture = "MistralForCausalLM"

    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096
    attention_bias: Literal[False] = False

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Qwen2(_SiluConfig):
    architecture = "Qwen2ForCausalLM"

    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: tuple[_LayerType, ...] | None = None
    use_mrope: Literal[False] = False

    def has_bias(self, projection: str) -> bool:
        return projection.endswith(("q_proj", "k_proj", "v_proj"))

    def window(self, layer: int) -> int | None:
        is_sliding = layer >= self.max_window_layers
        if self.layer_types:
            is_sliding = self.layer_types[layer] == _SLIDING
        return self.sliding_window if self.use_sliding_window and is_sliding else None


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"
    has_head_norms = True

    head_dim: PositiveInt = 128
    attention_bias: bool = False

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection.startswith("self_attn.")


class Phi3(_SiluConfig):
    architecture = "Phi3ForCausalLM"
    is_packed = True

    rms_norm_eps: PositiveFloat = 1e-5
    original_max_position_embeddings: _Positions = 4096
    partial_rotary_factor: float = 1
    sliding_window: PositiveInt | None = None
    # Microsoft's own files have these keys, with values that change nothing.
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False
    full_attn_mod: Literal[1] = 1
    interpolate_factor: Literal[1] = 1

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def rotary(self, layer: int) -> Rotary:
        return self._rotary(
            self.rope_scaling or self.rope_parameters,
            partial_rotary_factor=self.partial_rotary_factor,
            original_max_position_embeddings=self.original_max_position_embeddings,
        )


class Gemma(DecoderConfig):
    """Gemma scales its embeddings, and has a norm after each block too.

    Its norms store their weights less 1, and its MLP uses GELU.
    """

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    tie_word_embeddings: bool = True
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: PositiveFloat | None
    final_logit_softcapping: PositiveFloat | None
    sliding_window: PositiveInt = 4096
    # One layer in this many attends to all tokens.
    sliding_window_pattern: PositiveInt
    layer_types: tuple[_LayerType, ...] | None = None

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection.startswith("self_attn.")

    def window(self, layer: int) -> int | None:
        is_sliding = bool((layer + 1) % self.sliding_window_pattern)
        if self.layer_types:
            is_sliding = self.layer_types[layer] == _SLIDING
        return self.sliding_window if is_sliding else None


class Gemma2(Gemma):
    architecture = "Gemma2ForCausalLM"

    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30
    sliding_window_pattern: Literal[2] = 2
    # Google's own files repeat the window under this name.
    sliding_window_size: Literal[4096] = 4096


class Gemma3(Gemma):
    architecture = "Gemma3ForCausalLM"
    has_head_norms = True

    rope_theta: float = 1_000_000
    rope_local_base_freq: float = 10_000
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: PositiveInt = Field(
        default=6,
        validation_alias=AliasChoices(
            "sliding_window_pattern", "_sliding_window_pattern"
        ),
    )
    # A file may have both spellings. transformers then reads only the first.
    saved_pattern: PositiveInt = Field(default=6, alias="_sliding_window_pattern")
    use_bidirectional_attention: Literal[False] = False

    def rotary(self, layer: int) -> Rotary:
        sections = self.rope_parameters or {}
        if not sections.keys() <= {_SLIDING, _FULL}:
            raise Unsupported("config.json: expected rope_parameters by layer type")
        if self.window(layer):
            theta = self.rope_local_base_freq
            return self._rotary(sections.get(_SLIDING), rope_theta=theta)
        return self._rotary(self.rope_scaling or sections.get(_FULL))


_ROTARY = TypeAdapter[Rotary](AnyRotary)
# The keys are the values of `model_type`.
FAMILIES: dict[str, type[DecoderConfig]] = {
    "llama": Llama,
    "smollm3": SmolLM3,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "phi3": Phi3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
}


def parse_config(values: Mapping[str, Any]) -> DecoderConfig:
    """Raises `Unsupported` unless all that a `config.json` says is understood."""
    family = FAMILIES.get(str(values.get("model_type")))
    if family is None:
        raise Unsupported(f"its model_type is {values.get('model_type')!r:.80}")
    if values.get("architectures") != [family.architecture]:
        raise Unsupported(f"its architectures are {values.get('architectures')!r:.80}")
    relevant = {
        key: value
        for key, value in values.items()
        if key in family.model_fields
        or not (value is None or _IRRELEVANT.fullmatch(key))
    }
    try:
        config = family.model_validate(relevant)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            raise Unsupported(
                f"config.json has the unknown key {first['loc'][0]!r:.80}"
            ) from None
        raise Unsupported(f"config.json: {describe_invalid(error)}") from None
    _check_sizes(config)
    return config


def _check_sizes(config: DecoderConfig) -> None:
    layers = config.num_hidden_layers
    for key in ("layer_types", "no_rope_layers"):
        if 0 < len(getattr(config, key, None) or ()) < layers:
            raise Unsupported(f"config.json: expected {layers} items in {key}")
    if config.num_attention_heads % config.cached_heads:
        raise Unsupported(
            "config.json: num_key_value_heads does not divide num_attention_heads"
        )
    rotaries = filter(None, map(config.rotary, range(layers)))
    for size in {config.head_size, *(r.width(config.head_size) for r in rotaries)}:
        if size % _HEAD_MULTIPLE or not size:
            raise Unsupported(
                f"its heads have or rotate {size} values, and not a multiple of "
                f"{_HEAD_MULTIPLE}"
            )
