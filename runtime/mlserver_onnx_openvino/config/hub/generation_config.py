"""transformers' `generation_config.json`: a model's own way to choose its tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
)

from ...core.errors import LoadError
from .folder import find, parse
from .genai import read_genai
from .model_config import WithTextSection

FILE = "generation_config.json"
# The options of transformers that we lack, each with the value that switches it off.
# Those of the first two groups change only a beam search, or only a sampled text.
BEAM_OPTIONS: Mapping[str, Any] = {"num_beam_groups": 1, "diversity_penalty": 0}
SAMPLING_OPTIONS: Mapping[str, Any] = {
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    "typical_p": 1,
    "top_h": None,
}
UNSUPPORTED: Mapping[str, Any] = {
    **BEAM_OPTIONS,
    **SAMPLING_OPTIONS,
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "forced_decoder_ids"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time"), None),
    **dict.fromkeys(("token_healing", "dola_layers", "watermarking_config"), None),
    "constraints": None,
}

_AsTuple = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Tokens = Annotated[tuple[int, ...], _AsTuple]


class _TokenIds(WithTextSection):
    """A generation_config.json may leave these to config.json."""

    bos_token_id: int | None = None
    eos_token_id: _Tokens = ()
    decoder_start_token_id: NonNegativeInt | None = None


class GenerationConfig(_TokenIds):
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: _Tokens = ()
    # The two lengths count the decoder's prompt too.
    max_length: PositiveInt | None = None
    min_length: NonNegativeInt = 0
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    do_sample: bool = False
    temperature: float = Field(1.0, ge=0)
    top_k: NonNegativeInt | None = None
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    no_repeat_ngram_size: NonNegativeInt = 0
    num_beams: PositiveInt = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    suppress_tokens: _Tokens = ()
    begin_suppress_tokens: _Tokens = ()
    bad_words_ids: tuple[Annotated[_Tokens, Field(min_length=1)], ...] = ()
    stop_strings: Annotated[tuple[str, ...], _AsTuple] = ()

    @property
    def lacking(self) -> dict[str, Any]:
        """Returns the options that it sets and that we do not support."""
        return {
            key: value
            for key, value in (self.model_extra or {}).items()
            if key in UNSUPPORTED and not is_off(value, UNSUPPORTED[key])
        }

    def within(self, vocabulary: int) -> "GenerationConfig":
        """Returns a copy without the end and banned tokens that the graph lacks."""
        known = range(vocabulary)
        needed = (self.decoder_start_token_id, self.forced_bos_token_id)
        for token in (*needed, *self.forced_eos_token_id):
            if token is not None and token not in known:
                raise LoadError(
                    f"{FILE} names token {token}, but the graph has only {vocabulary}: "
                    "they are not of one model"
                )
        changes: dict[str, Any] = {
            key: tuple(token for token in getattr(self, key) if token in known)
            for key in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
        }
        runs = tuple(run for run in self.bad_words_ids if run[-1] in known)
        return self.model_copy(update=changes | {"bad_words_ids": runs})


def is_off(value: Any, neutral: Any) -> bool:
    """Returns whether an option's value is the one that switches it off."""
    return value in (None, neutral, "", [], {}) or (neutral is None and value is False)


def read_generation_config(folders: Sequence[Path]) -> GenerationConfig:
    # Older models have these options among the others of config.json.
    path = find(folders, FILE)
    config_path = find(folders, "config.json")
    if not (path or config_path):
        return parse(GenerationConfig, *read_genai(folders))
    config = parse(GenerationConfig, path or config_path)
    missing = _TokenIds.model_fields.keys() - config.model_fields_set
    if path is None or not missing:
        return config
    return config.model_copy(
        update=parse(_TokenIds, config_path).model_dump(include=missing)
    )
