"""A request's parameters, laid over the model's `generation_config.json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...config.hub.generation_config import (
    FILE,
    OF_BEAMS,
    OF_SAMPLING,
    UNSUPPORTED,
    GenerationConfig,
)
from ...config.hub.tokenizer import Vocabulary
from ...core.errors import InvalidRequest
from ..sampling_params import SamplingParams
from .detokenizer import Stops
from .parameters import MOST_BEAMS, GenerationParameters

# transformers applies this if a model samples and names no `top_k`.
_DEFAULT_TOP_K = 50
# The parameters that simply replace the file's key of the same name.
_OVERRIDING = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "forced_bos_token_id"),
    *("num_beams", "length_penalty", "early_stopping"),
)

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
        given: GenerationParameters,
        config: GenerationConfig,
        vocabulary: Vocabulary,
    ) -> "Words":
        stops = [*filter(None, given.stop)] or [*filter(None, config.stop_strings)]
        forms = []
        for word in filter(str.strip, given.bad_words):
            # A word has other tokens at the start of a text than after a space.
            forms += [word, word.lstrip(), f" {word.lstrip()}"]
        banned = [tuple(run) for run in vocabulary.encode(forms) if run]
        return cls(Stops.of(stops, vocabulary.special_tokens), banned)


class SamplingRules:
    """The constructor raises `InvalidRequest` for what this model cannot do."""

    def __init__(
        self,
        given: GenerationParameters,
        config: GenerationConfig,
        size: int,
        words: Words | None = None,
    ) -> None:
        """`size` is that of the logits."""
        _check_ids(given, size)
        self.given = given
        own = {key: getattr(given, key) for key in _OVERRIDING}
        config = self._config = config.model_copy(
            update={key: value for key, value in own.items() if value is not None}
        )
        self.words = words or Words(Stops(), ())
        usual = () if given.ignore_eos else given.eos_token_id or config.eos_token_id
        ends = (*usual, *given.end_id)
        randomness = _randomness(given, config)
        samples = bool(randomness.get("temperature"))
        self.beams = _beams(given, config, samples)
        _refuse_lacking_defaults(given.model_extra or {}, config, samples, self.beams)
        banned = [run for run in config.bad_words_ids if run not in set(zip(ends))]
        banned += (run for run in self.words.banned if max(run) < size)
        self._common: dict[str, Any] = {
            **randomness,
            "seed": None if given.seed is None else given.seed % 2**64,
            "end_tokens": ends,
            "banned": (*banned, *zip(config.suppress_tokens)),
            "banned_first": config.begin_suppress_tokens,
            "forced_last": next(iter(config.forced_eos_token_id), None),
            "logit_bias": tuple(given.logit_bias.items()),
            "beams": self.beams,
            "renormalises": config.renormalize_logits,
        }
        for key in _COPIED:
            source = config if key in GenerationConfig.model_fields else given
            self._common[key] = getattr(source, key)

    def sampling(
        self, prompt_length: int, room: int, default: int | None
    ) -> SamplingParams:
        """`room` is how many tokens fit behind the decoder's prompt.

        `default` is the number of tokens if neither request nor model names one.
        """
        given = self.given
        config = self._config
        if given.forced_bos_token_id is not None and prompt_length > 1:
            raise InvalidRequest(
                "parameter 'forced_bos_token_id' is for models with an encoder: put "
                "the token at the end of the prompt"
            )
        by_length = max((config.max_length or 0) - prompt_length, 0)
        least = config.min_new_tokens if given.min_tokens is None else given.min_tokens
        most = given.max_tokens or config.max_new_tokens or by_length or default
        return SamplingParams(
            max_tokens=0 if given.max_tokens == 0 else min(most or room, room),
            min_tokens=config.min_length - prompt_length if least is None else least,
            forced_first=config.forced_bos_token_id if prompt_length == 1 else None,
            **self._common,
        )


def _check_ids(given: GenerationParameters, size: int) -> None:
    named = {
        "eos_token_id": given.eos_token_id,
        "end_id": given.end_id,
        "forced_bos_token_id": [given.forced_bos_token_id or 0],
        "logit_bias": list(given.logit_bias),
    }
    for key, ids in named.items():
        if (highest := max(ids, default=0)) >= size:
            raise InvalidRequest(
                f"parameter {key!r}: expected ids from 0 to {size - 1}, got {highest}"
            )


def _beams(given: GenerationParameters, config: GenerationConfig, samples: bool) -> int:
    """A request that asks for sampling switches off the model's own beams."""
    beams = config.num_beams
    if samples and beams > 1:
        if given.num_beams or config.do_sample:
            raise InvalidRequest(
                f"a search with {beams} beams cannot sample too: send "
                '"temperature": 0, or "num_beams": 1'
            )
        return 1
    if beams > MOST_BEAMS:
        raise InvalidRequest(
            f"the model's own default num_beams={beams} is over the limit: send "
            f'"num_beams": {MOST_BEAMS}'
        )
    if given.n > beams > 1:
        raise InvalidRequest(f"parameter 'n': expected at most the {beams} beams")
    return beams


def _refuse_lacking_defaults(
    given: Mapping[str, Any], config: GenerationConfig, samples: bool, beams: int
) -> None:
    """The request may have switched off what the model's own file asks for."""
    for key, value in config.lacking.items():
        is_idle = (key in OF_BEAMS and beams == 1) or (
            key in OF_SAMPLING and not samples
        )
        if not (key in given or is_idle):
            off = "false" if UNSUPPORTED[key] is None else UNSUPPORTED[key]
            raise InvalidRequest(
                f"the model's own default {key}={value!r:.40} is not supported: remove "
                f'it from its {FILE}, or send "{key}": {off}'
            )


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
