"""A request's parameters, laid over the model's `generation_config.json`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    Strict,
)

from ..config.hub.generation_config import (
    FILE,
    LACKING,
    OF_BEAMS,
    OF_SAMPLING,
    GenerationConfig,
    is_off,
)
from ..config.settings import Count, Options, no_boolean
from ..core.errors import InvalidRequest
from ..core.parameters import Parameters
from .logits_processors import Sampling

# Other servers' names for our parameters.
_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "random_seed": "seed",
    "stop_words": "stop",
    "stop_strings": "stop",
    "stop_sequences": "stop",
}
# What transformers, OpenAI, vLLM, TGI or TensorRT-LLM offer and we do not take from a
# request, each with the value that asks for nothing.
REFUSED: Mapping[str, Any] = {
    **LACKING,
    **dict.fromkeys(("n", "best_of", "beam_width"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "logit_bias", "echo", "suffix", "tools"), None),
    **dict.fromkeys(("bad_words", "bad_words_ids", "stop_token_ids", "grammar"), None),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "sampling_parameters"), None),
    **dict.fromkeys(("truncate", "return_full_text", "return_log_probs"), None),
    **dict.fromkeys(("max_length", "min_length", "suppress_tokens"), None),
    **dict.fromkeys(("details", "decoder_input_details", "watermark"), None),
    **dict.fromkeys(("exclude_input_in_output", "skip_special_tokens"), True),
    "response_format": {"type": "text"},
}
_MOST_STOPS, _LONGEST_STOP = 64, 1024
# transformers applies this if a model samples and names no `top_k`.
_DEFAULT_TOP_K = 50
_HIGHEST = 1000
# The parameters that simply replace the file's key of the same name.
_OVERRIDING = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "forced_bos_token_id"),
)


class GenerationOptions(Options):
    prefix: str | None = None
    max_length: Count | None = None
    max_cache_bytes: Count | None = None
    prefix_cache: bool = True


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Many = BeforeValidator(_listed), Field(max_length=_MOST_STOPS)
_Ids = Annotated[list[NonNegativeInt], *_Many]
# MLServer's gRPC messages have no parameter for a float, so it may come as text.
_Number = Annotated[float, Strict(False), BeforeValidator(no_boolean)]


class GenerationParameters(Parameters):
    """What a request says. None leaves the choice to the model's own files."""

    # The keys that we lack are kept, as one may switch off a model's default.
    model_config = ConfigDict(extra="allow")

    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=_LONGEST_STOP)]], *_Many] = (
        Field([])
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    do_sample: bool | None = None
    temperature: _Number | None = Field(None, ge=0, le=_HIGHEST)
    top_k: int | None = Field(None, ge=-1)
    top_p: _Number | None = Field(None, ge=0, le=1)
    min_p: _Number | None = Field(None, ge=0, le=1)
    repetition_penalty: _Number | None = Field(None, ge=0.001, le=_HIGHEST)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=_HIGHEST)
    eos_token_id: _Ids = Field([])
    end_id: _Ids = Field([])
    forced_bos_token_id: NonNegativeInt | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        _refuse_lacking(given)
        return super().parse(_without_aliases(given))


# All that a request may have. The last three change no text without a beam search.
KNOWN = frozenset(
    {
        *(*GenerationParameters.model_fields, *_ALIASES, *REFUSED),
        *("length_penalty", "early_stopping", "use_cache"),
    }
)


class SamplingRules:
    """The constructor raises `InvalidRequest` for what this model cannot do."""

    def __init__(
        self, given: GenerationParameters, config: GenerationConfig, vocabulary: int
    ) -> None:
        for key in ("eos_token_id", "end_id", "forced_bos_token_id"):
            if (highest := max(_listed(getattr(given, key) or 0))) >= vocabulary:
                raise InvalidRequest(
                    f"parameter {key!r}: expected ids from 0 to {vocabulary - 1}, "
                    f"got {highest}"
                )
        self._given = given
        self.cache_salt = ascii((given.cache_salt, given.prompt_cache_key)).encode()
        own = {key: getattr(given, key) for key in _OVERRIDING}
        config = self._config = config.model_copy(
            update={key: value for key, value in own.items() if value is not None}
        )
        self.stops = [*filter(None, given.stop)] or [*filter(None, config.stop_strings)]
        ends = (*(given.eos_token_id or config.eos_token_id), *given.end_id)
        randomness = _randomness(given, config)
        _refuse_lacking_defaults(
            given.model_extra or {}, config, bool(randomness.get("temperature"))
        )
        alone = [(token,) for token in ends]
        banned = [run for run in config.bad_words_ids if run not in alone]
        self._common: dict[str, Any] = {
            **randomness,
            "seed": None if given.seed is None else given.seed % 2**64,
            "end_tokens": ends,
            "repetition_penalty": config.repetition_penalty,
            "no_repeat_ngram_size": config.no_repeat_ngram_size,
            "banned": (*banned, *zip(config.suppress_tokens)),
            "banned_first": config.begin_suppress_tokens,
            "forced_last": next(iter(config.forced_eos_token_id), None),
        }

    def sampling(self, prompt_length: int, room: int, default: int | None) -> Sampling:
        """`room` is how many tokens fit behind the decoder's prompt.

        `default` is the number of tokens if neither request nor model names one.
        """
        given, config = self._given, self._config
        if given.forced_bos_token_id is not None and prompt_length > 1:
            raise InvalidRequest(
                "parameter 'forced_bos_token_id' is for models with an encoder: put "
                "the token at the end of the prompt"
            )
        by_length = max((config.max_length or 0) - prompt_length, 0)
        least = config.min_new_tokens if given.min_tokens is None else given.min_tokens
        most = given.max_tokens or config.max_new_tokens or by_length or default
        return Sampling(
            max_tokens=min(most or room, room),
            min_tokens=config.min_length - prompt_length if least is None else least,
            forced_first=config.forced_bos_token_id if prompt_length == 1 else None,
            **self._common,
        )


def _refuse_lacking(given: Mapping[str, Any]) -> None:
    for key in sorted(REFUSED.keys() & given.keys()):
        if not is_off(given[key], REFUSED[key]):
            raise InvalidRequest(
                f"parameter {key!r} is not supported: leave it out",
                f"got {given[key]!r:.40}",
            )


def _refuse_lacking_defaults(
    given: Mapping[str, Any], config: GenerationConfig, samples: bool
) -> None:
    """The request may have switched off what the model's own file asks for."""
    for key, value in config.lacking.items():
        if not (
            key in given or key in OF_BEAMS or (key in OF_SAMPLING and not samples)
        ):
            off = "false" if LACKING[key] is None else LACKING[key]
            raise InvalidRequest(
                f"the model's own default {key}={value!r:.40} is not supported: remove "
                f'it from its {FILE}, or send "{key}": {off}'
            )


def _without_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in given.items():
        name = _ALIASES.get(key, key)
        is_absent = value is None or (name == "stop" and value in ("", []))
        if not is_absent and merged.setdefault(name, value) != value:
            raise InvalidRequest(
                f"parameter {name!r} is given under two names, with different values"
            )
    return merged


def _randomness(
    given: GenerationParameters, config: GenerationConfig
) -> dict[str, Any]:
    """A request that names a way to sample is sampled, whatever the model's default."""
    is_asked_for = (
        given.temperature is not None
        or bool(given.min_p)
        or (given.top_k or 0) > 1
        or (given.top_p is not None and given.top_p < 1)
    )
    samples = (
        (config.do_sample or is_asked_for)
        if given.do_sample is None
        else given.do_sample
    )
    top_k = _DEFAULT_TOP_K * config.do_sample if config.top_k is None else config.top_k
    if not samples or top_k == 1 or config.top_p == 0:
        return {}
    others = config.model_dump(include={"temperature", "top_p", "min_p"})
    return others | {"top_k": max(top_k, 0)}
