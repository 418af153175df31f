"""transformers' `generation_config.json`: a model's own way to choose its tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from .folder import HubFile, find, parse

FILE = "generation_config.json"
# The options of transformers that we lack, each with the value that switches it off.
LACKING: Mapping[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("diversity_penalty", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "forced_decoder_ids"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time"), None),
    **dict.fromkeys(("token_healing", "dola_layers", "watermarking_config"), None),
}
# These change no text, or only that of a beam search.
_HARMLESS = (
    *("_", "transformers_version", "pad_token_id", "use_cache", "cache_", "output_"),
    *("return_", "early_stopping", "length_penalty", "renormalize_logits"),
)

_AsTuple = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Tokens = Annotated[tuple[NonNegativeInt, ...], _AsTuple]


class GenerationConfig(HubFile):
    bos_token_id: int | None = None
    eos_token_id: _Tokens = ()
    decoder_start_token_id: NonNegativeInt | None = None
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
    repetition_penalty: float = Field(1.0, gt=0)
    no_repeat_ngram_size: NonNegativeInt = 0
    suppress_tokens: _Tokens = ()
    begin_suppress_tokens: _Tokens = ()
    bad_words_ids: tuple[Annotated[_Tokens, Field(min_length=1)], ...] = ()
    stop_strings: Annotated[tuple[str, ...], _AsTuple] = ()

    @property
    def tokens(self) -> list[int]:
        """All ids that a sequence may be given, or be kept from."""
        single = (self.decoder_start_token_id, self.forced_bos_token_id)
        runs = (self.eos_token_id, self.forced_eos_token_id, *self.bad_words_ids)
        runs += (self.suppress_tokens, self.begin_suppress_tokens)
        return [token for run in (single, *runs) for token in run if token is not None]


def is_off(value: Any, neutral: Any) -> bool:
    """Whether an option's value asks for nothing."""
    return value in (None, neutral, "", [], {}) or (neutral is None and value is False)


def read_generation_config(
    folders: Sequence[Path],
) -> tuple[GenerationConfig, dict[str, Any]]:
    """Also returns the options that it sets and that we lack."""
    # Older models have these options among the others of config.json.
    own_file = find(folders, FILE)
    config = parse(GenerationConfig, own_file or find(folders, "config.json"))
    return config, {
        key: value
        for key, value in (config.model_extra or {}).items()
        if (key in LACKING or (own_file and not key.startswith(_HARMLESS)))
        and not is_off(value, LACKING.get(key))
    }
