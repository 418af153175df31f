"""Combines a request's parameters with the model's `generation_config.json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...config.hub.generation_config import (
    BEAM_OPTIONS,
    FILE,
    SAMPLING_OPTIONS,
    UNSUPPORTED,
    GenerationConfig,
)
from ...config.hub.tokenizer import Vocabulary
from ...core.errors import InvalidRequest
from ..sampling_params import SamplingParams
from .detokenizer import Stops
from .parameters import MAX_BEAMS, GenerationParameters

# transformers applies this if a model samples and names no `top_k`.
_DEFAULT_TOP_K = 50
# These parameters replace the file's key of the same name. The others that both have
# are combined by rules of their own.
_OVERRIDING = (
    GenerationParameters.model_fields.keys() & GenerationConfig.model_fields.keys()
) - {"do_sample", "eos_token_id"}

# Any other parameter goes to the field of its name in `SamplingParams`, with the file's
# value as its default. These are worked out from several parameters instead.
_DERIVED = {"max_tokens", "min_tokens", "seed", "logit_bias"}
_DERIVED |= {"temperature", "top_k", "top_p", "min_p"}
_COPIED = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name in GenerationParameters.model_fields and field.name not in _DERIVED
]


class Words(NamedTuple):
    """A request's stop strings and bad words, as one tokenizer spells them."""

    stops: Stops
    banned: Sequence[tuple[int, ...]]

    @classmethod
    def of(
        cls,
        parameters: GenerationParameters,
        config: GenerationConfig,
        vocabulary: Vocabulary,
    ) -> "Words":
        stops = [*filter(None, parameters.stop)] or [*filter(None, config.stop_strings)]
        spellings = []
        for word in filter(str.strip, parameters.bad_words):
            # A word has other tokens at the start of a text than after a space.
            spellings += [word, word.lstrip(), f" {word.lstrip()}"]
        banned = [tuple(tokens) for tokens in vocabulary.encode(spellings) if tokens]
        return cls(Stops.of(stops, vocabulary.special_tokens), banned)


class SamplingRules:
    """A request's sampling rules for one model.

    It raises `InvalidRequest` if they cannot apply.
    """

    def __init__(
        self,
        parameters: GenerationParameters,
        config: GenerationConfig,
        vocabulary_size: int,
        words: Words | None = None,
    ) -> None:
        """`vocabulary_size` is the number of logits."""
        _check_ids(parameters, vocabulary_size)
        self.parameters = parameters
        overrides = {key: getattr(parameters, key) for key in _OVERRIDING}
        config = config.model_copy(
            update={key: value for key, value in overrides.items() if value is not None}
        )
        self._config = config
        self.words = words or Words(Stops(), ())
        default_ends = (
            ()
            if parameters.ignore_eos
            else parameters.eos_token_id or config.eos_token_id
        )
        ends = (*default_ends, *parameters.end_id)
        randomness = _randomness(parameters, config)
        samples = bool(randomness.get("temperature"))
        self.beams = _beams(parameters, config, samples)
        _refuse_unsupported_defaults(
            parameters.model_extra or {}, config, samples, self.beams
        )
        banned = [
            tokens for tokens in config.bad_words_ids if tokens not in set(zip(ends))
        ]
        banned += (
            tokens for tokens in self.words.banned if max(tokens) < vocabulary_size
        )
        self._common: dict[str, Any] = {
            **randomness,
            "seed": None if parameters.seed is None else parameters.seed % 2**64,
            "end_tokens": ends,
            "banned": (*banned, *zip(config.suppress_tokens)),
            "banned_first": config.begin_suppress_tokens,
            "forced_last": next(iter(config.forced_eos_token_id), None),
            "logit_bias": tuple(parameters.logit_bias.items()),
            "beams": self.beams,
            "renormalises": config.renormalize_logits,
        }
        for key in _COPIED:
            source = config if key in GenerationConfig.model_fields else parameters
            self._common[key] = getattr(source, key)

    def sampling(
        self, prompt_length: int, room: int, default: int | None
    ) -> SamplingParams:
        """Returns the parameters for one prompt, after which `room` tokens fit.

        `default` is the number of tokens to generate if neither the request nor the
        model says.
        """
        parameters = self.parameters
        config = self._config
        if parameters.forced_bos_token_id is not None and prompt_length > 1:
            raise InvalidRequest(
                "parameter 'forced_bos_token_id' is for models with an encoder: put "
                "the token at the end of the prompt"
            )
        by_length = max((config.max_length or 0) - prompt_length, 0)
        min_tokens = (
            config.min_new_tokens
            if parameters.min_tokens is None
            else parameters.min_tokens
        )
        max_tokens = (
            parameters.max_tokens or config.max_new_tokens or by_length or default
        )
        return SamplingParams(
            max_tokens=0
            if parameters.max_tokens == 0
            else min(max_tokens or room, room),
            min_tokens=config.min_length - prompt_length
            if min_tokens is None
            else min_tokens,
            forced_first=config.forced_bos_token_id if prompt_length == 1 else None,
            **self._common,
        )


def _check_ids(parameters: GenerationParameters, vocabulary_size: int) -> None:
    named = {
        "eos_token_id": parameters.eos_token_id,
        "end_id": parameters.end_id,
        "forced_bos_token_id": [parameters.forced_bos_token_id or 0],
        "logit_bias": list(parameters.logit_bias),
    }
    for key, ids in named.items():
        if (highest := max(ids, default=0)) >= vocabulary_size:
            raise InvalidRequest(
                f"parameter {key!r}: expected ids from 0 to {vocabulary_size - 1}, "
                f"got {highest}"
            )


def _beams(
    parameters: GenerationParameters, config: GenerationConfig, samples: bool
) -> int:
    """Returns the number of beams.

    A request to sample turns off the model's default beams.
    """
    beams = config.num_beams
    if samples and beams > 1:
        if parameters.num_beams or config.do_sample:
            raise InvalidRequest(
                f"a search with {beams} beams cannot sample too: send "
                '"temperature": 0, or "num_beams": 1'
            )
        return 1
    if beams > MAX_BEAMS:
        raise InvalidRequest(
            f"the model's own default num_beams={beams} is over the limit: send "
            f'"num_beams": {MAX_BEAMS}'
        )
    if parameters.n > beams > 1:
        raise InvalidRequest(f"parameter 'n': expected at most the {beams} beams")
    return beams


def _refuse_unsupported_defaults(
    parameters: Mapping[str, Any], config: GenerationConfig, samples: bool, beams: int
) -> None:
    """Refuses a default of the model that we do not support, unless the request turns
    it off.
    """
    for key, value in config.lacking.items():
        has_no_effect = (key in BEAM_OPTIONS and beams == 1) or (
            key in SAMPLING_OPTIONS and not samples
        )
        if not (key in parameters or has_no_effect):
            off = "false" if UNSUPPORTED[key] is None else UNSUPPORTED[key]
            raise InvalidRequest(
                f"the model's own default {key}={value!r:.40} is not supported: remove "
                f'it from its {FILE}, or send "{key}": {off}'
            )


def _randomness(
    parameters: GenerationParameters, config: GenerationConfig
) -> dict[str, Any]:
    """Returns the options for sampling, or none for greedy decoding.

    A request that sets any of them is sampled, whatever the model's default is.
    """
    is_asked_for = (
        parameters.temperature is not None
        or bool(parameters.min_p)
        or (parameters.top_k or 0) > 1
        or (parameters.top_p is not None and parameters.top_p < 1)
    )
    samples = (
        (config.do_sample or is_asked_for)
        if parameters.do_sample is None
        else parameters.do_sample
    )
    top_k = config.top_k
    if top_k is None:
        top_k = _DEFAULT_TOP_K if config.do_sample else 0
    if not samples or top_k == 1 or config.top_p == 0:
        return {}
    others = config.model_dump(include={"temperature", "top_p", "min_p"})
    return others | {"top_k": max(top_k, 0)}
