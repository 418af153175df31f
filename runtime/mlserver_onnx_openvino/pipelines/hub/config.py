"""transformers' `config.json`: the architecture, the positions and the labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ...core.errors import LoadError
from ...core.labels import Labels
from .folder import HubFile, find, parse

Activation = Literal["softmax", "sigmoid", "none"]

# These count positions from the one after the id of their padding token.
_OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"),
    *("data2vec-text", "longformer", "ibert", "xmod", "roberta-prelayernorm"),
}


class Config(HubFile):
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
    max_position_embeddings: int = -1
    n_positions: int = -1
    pad_token_id: int | None = None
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
        """How many tokens the model has positions for."""
        count = max(self.max_position_embeddings, self.n_positions)
        return count - self.first_position if count > 0 else None

    @property
    def labels(self) -> Labels:
        if set(self.id2label) != set(range(len(self.id2label))):
            raise LoadError(
                "config.json: expected id2label to count from 0, with no gap"
            )
        return tuple(str(self.id2label[index]) for index in range(len(self.id2label)))

    def activation(self, classes: int) -> Activation:
        """What transformers' pipelines apply to a classifier's logits."""
        is_multi_label = self.problem_type == "multi_label_classification"
        return "sigmoid" if is_multi_label or classes == 1 else "softmax"


def read_config(folders: Sequence[Path]) -> Config:
    return parse(Config, find(folders, "config.json"))
