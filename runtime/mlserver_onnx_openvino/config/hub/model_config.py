"""transformers' `config.json`: the architecture, the positions and the labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from ...core.errors import LoadError
from ...core.tensors import Labels
from .folder import HubFile, find, parse
from .genai import read_genai

Activation = Literal["softmax", "sigmoid", "none"]

# These count positions from the one after the id of their padding token.
_OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"),
    *("data2vec-text", "longformer", "ibert", "xmod", "roberta-prelayernorm"),
}


# What models call their number of positions. The first that a file has counts.
_POSITION_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "context_length"),
    *("model_max_length", "max_target_positions", "max_decoder_position_embeddings"),
    *("max_sequence_length", "max_seq_length", "seq_length", "n_ctx"),
)
# A model of several parts describes its language model under one of these.
_TEXT_SECTIONS = ("text_config", "decoder")


class _Rope(HubFile):
    rope_type: str | None = Field(
        None, validation_alias=AliasChoices("rope_type", "type")
    )
    original_max_position_embeddings: PositiveInt | None = None


class WithTextSection(HubFile):
    @model_validator(mode="before")
    @classmethod
    def _lift(cls, values: Any) -> Any:
        """Lifts the lengths and token ids of a nested language model."""
        for key in _TEXT_SECTIONS if isinstance(values, dict) else ():
            if isinstance(part := values.get(key), dict):
                names = (
                    n for n in part if n in _POSITION_KEYS or n.endswith("_token_id")
                )
                return {n: part[n] for n in names if part[n] is not None} | values
        return values


class Config(WithTextSection):
    architectures: tuple[str, ...] = ()
    model_type: str = ""
    is_encoder_decoder: bool = False
    is_causal: bool = True
    problem_type: (
        Literal[
            "regression", "single_label_classification", "multi_label_classification"
        ]
        | None
    ) = None
    id2label: dict[int, str | int] = Field(default_factory=dict)
    stated_positions: int = Field(
        default=-1, validation_alias=AliasChoices(*_POSITION_KEYS)
    )
    rope: _Rope | None = Field(
        default=None, validation_alias=AliasChoices("rope_parameters", "rope_scaling")
    )
    original_max_position_embeddings: PositiveInt | None = None
    # timm's names for the classes.
    label_names: tuple[str, ...] = ()
    pad_token_id: int | None = None
    head_dim: int | None = None
    # Whisper's, with transformers' defaults.
    num_mel_bins: int = 80
    median_filter_width: int = Field(default=7, ge=1, le=99)
    max_source_positions: int = 1500
    # What an encoder-decoder model wants before each text.
    prefix: str = ""
    # sentence-transformers notes a cross-encoder's activation in one of these.
    sentence_transformers: dict[str, Any] = Field(default_factory=dict)
    sbert_ce_default_activation_function: str | None = None

    def is_for(self, head: str) -> bool:
        """`head` is the end of a class's name, such as `ForImageClassification`."""
        return any(head in name for name in self.architectures)

    @property
    def is_decoder_only(self) -> bool:
        return self.is_for("ForCausalLM") or self.is_for("LMHeadModel")

    @property
    def first_position(self) -> int:
        if self.model_type not in _OFFSET_POSITIONS:
            return 0
        return 1 + (1 if self.pad_token_id is None else self.pad_token_id)

    @property
    def positions(self) -> int | None:
        """Returns how many tokens the model has positions for."""
        count = self.stated_positions
        rope = self.rope
        if rope and rope.rope_type in ("longrope", "su"):
            # Past this length the model changes to a second table of frequencies, and
            # an export holds only the one that was traced.
            original = self.original_max_position_embeddings
            count = original or rope.original_max_position_embeddings or count
        return count - self.first_position if count > 0 else None

    @property
    def labels(self) -> Labels:
        if set(self.id2label) != set(range(len(self.id2label))):
            raise LoadError(
                "config.json: expected id2label to count from 0, with no gap"
            )
        labels = (str(self.id2label[index]) for index in range(len(self.id2label)))
        return tuple(labels) or self.label_names

    def activation(self, classes: int) -> Activation:
        """Returns what transformers' pipelines apply to a classifier's logits."""
        if self.problem_type == "regression":
            return "none"
        is_multi_label = self.problem_type == "multi_label_classification"
        return "sigmoid" if is_multi_label or classes == 1 else "softmax"


def read_config(folders: Sequence[Path]) -> Config:
    path = find(folders, "config.json")
    return parse(Config, path) if path else parse(Config, *read_genai(folders))
