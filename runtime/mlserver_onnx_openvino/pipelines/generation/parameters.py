"""A request's parameters, laid over the model's `generation_config.json`."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import InvalidRequest
from ...core.parameters import flag, number, whole_number
from ...scheduling.generation.sampling import Sampling
from ..hub.generation_config import (
    FILE,
    LACKING,
    OF_BEAMS,
    OF_SAMPLING,
    GenerationConfig,
    is_off,
)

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
# All that a request may have. The last three change no text without a beam search.
KNOWN = frozenset(
    {
        *("max_tokens", "min_tokens", "stop", "seed", "do_sample", "temperature"),
        *("top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size"),
        *("end_id", "eos_token_id", "forced_bos_token_id", *_ALIASES, *REFUSED),
        *("length_penalty", "early_stopping", "use_cache"),
    }
)
_MOST_STOPS, _LONGEST_STOP = 64, 1024
# transformers applies this if a model samples and names no `top_k`.
_USUAL_TOP_K = 50
_HIGHEST = 1000


class Parameters:
    """The constructor raises `InvalidRequest` for anything invalid, or that we lack."""

    def __init__(
        self, given: Mapping[str, Any], config: GenerationConfig, vocabulary: int
    ) -> None:
        _refuse_lacking(given)
        given, self._config = _without_aliases(given), config
        self.stops = _stops(given.get("stop")) or [s for s in config.stop_strings if s]
        self._max_tokens = whole_number(given, "max_tokens", 0) or config.max_new_tokens
        self._min_tokens = config.min_new_tokens
        if "min_tokens" in given:
            self._min_tokens = whole_number(given, "min_tokens", 0, least=0)
        ends = _token_ids(given, "eos_token_id", vocabulary) or config.eos_token_id
        ends += _token_ids(given, "end_id", vocabulary)
        self._forced_first = config.forced_bos_token_id
        self._is_first_asked_for = "forced_bos_token_id" in given
        if self._is_first_asked_for:
            self._forced_first = whole_number(
                given, "forced_bos_token_id", 0, 0, vocabulary - 1
            )
        randomness = _randomness(given, config)
        _refuse_lacking_defaults(given, config, bool(randomness.get("temperature")))
        seed = whole_number(given, "seed", 0, least=-(2**63), most=2**64 - 1) % 2**64
        alone = [(token,) for token in ends]
        banned = [run for run in config.bad_words_ids if run not in alone]
        self._common: dict[str, Any] = {
            **randomness,
            "seed": seed if "seed" in given else None,
            "end_tokens": ends,
            "repetition_penalty": number(
                given, "repetition_penalty", config.repetition_penalty, 0.001, _HIGHEST
            ),
            "no_repeat_ngram_size": whole_number(
                given, "no_repeat_ngram_size", config.no_repeat_ngram_size, 0, _HIGHEST
            ),
            "banned": (*banned, *zip(config.suppress_tokens)),
            "banned_first": config.begin_suppress_tokens,
            "forced_last": next(iter(config.forced_eos_token_id), None),
        }

    def sampling(self, prompt_length: int, room: int, usual: int | None) -> Sampling:
        """`room` is how many tokens fit behind the decoder's prompt.

        `usual` is the number of tokens to make if neither request nor model names one.
        """
        config = self._config
        if self._is_first_asked_for and prompt_length > 1:
            raise InvalidRequest(
                "parameter 'forced_bos_token_id' is for models with an encoder: put "
                "the token at the end of the prompt"
            )
        by_length = max((config.max_length or 0) - prompt_length, 0)
        least = self._min_tokens
        return Sampling(
            max_tokens=min(self._max_tokens or by_length or usual or room, room),
            min_tokens=config.min_length - prompt_length if least is None else least,
            forced_first=self._forced_first if prompt_length == 1 else None,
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


def _token_ids(given: Mapping[str, Any], key: str, vocabulary: int) -> tuple[int, ...]:
    ids = given.get(key, [])
    ids = ids if isinstance(ids, list) and len(ids) <= _MOST_STOPS else [ids]
    return tuple(
        whole_number({key: x}, key, 0, 0, vocabulary - 1) for x in ids if x is not None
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


def _randomness(given: Mapping[str, Any], config: GenerationConfig) -> dict[str, Any]:
    """A request that names a way to sample is sampled, whatever the model's default."""
    usual_k = _USUAL_TOP_K * config.do_sample if config.top_k is None else config.top_k
    temperature = number(given, "temperature", config.temperature, 0, _HIGHEST)
    top_k = max(whole_number(given, "top_k", usual_k, least=-1), 0)
    top_p = number(given, "top_p", config.top_p, 0, 1)
    min_p = number(given, "min_p", config.min_p, 0, 1)
    is_asked_for = (
        "temperature" in given
        or ("min_p" in given and min_p > 0)
        or ("top_k" in given and top_k > 1)
        or ("top_p" in given and top_p < 1)
    )
    samples = flag(given, "do_sample", config.do_sample or is_asked_for)
    if not samples or top_k == 1 or top_p == 0:
        return {}
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}


def _stops(given: Any) -> list[str]:
    stops = [given] if isinstance(given, str) else [] if given is None else given
    if not (
        isinstance(stops, list)
        and len(stops) <= _MOST_STOPS
        and all(isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops)
    ):
        raise InvalidRequest(
            f"parameter 'stop': expected a text or a list of up to {_MOST_STOPS}, of "
            f"up to {_LONGEST_STOP} characters each"
        )
    return [stop for stop in stops if stop]
