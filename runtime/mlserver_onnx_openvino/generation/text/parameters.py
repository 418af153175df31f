"""The parameters of a request to generate, and their other names."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    NonNegativeInt,
    Strict,
    model_validator,
)

from ...config.hub.generation_config import UNSUPPORTED, is_off
from ...config.settings import Count, Options, no_boolean
from ...core.errors import InvalidRequest
from ...core.parameters import Parameters, TokenLimit
from ..chat.grammars.rules import Constraint, TextGrammar

# Other servers' names for our parameters.
ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "random_seed": "seed",
    "stop_words": "stop",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "stop_token_ids": "end_id",
    "beam_width": "num_beams",
    "num_return_sequences": "n",
}
# transformers, OpenAI, vLLM, TGI or TensorRT-LLM have these parameters, and we do not.
# Each is accepted only with the value here, which turns it off.
REFUSED: Mapping[str, Any] = {
    **UNSUPPORTED,
    "best_of": 1,
    # OpenAI's routes take these four themselves. No V2 output could hold their results.
    "top_logprobs": 0,
    **dict.fromkeys(("logprobs", "echo", "tools"), None),
    **dict.fromkeys(("suffix", "bad_words_ids", "grammar"), None),
    **dict.fromkeys(("use_beam_search", "sampling_parameters"), None),
    **dict.fromkeys(("truncate", "return_full_text", "return_log_probs"), None),
    **dict.fromkeys(("max_length", "min_length", "suppress_tokens"), None),
    **dict.fromkeys(("details", "decoder_input_details", "watermark"), None),
    **dict.fromkeys(("exclude_input_in_output", "skip_special_tokens"), True),
}
_LISTS = ("stop", "bad_words", "end_id")
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_MAX_NGRAM_LENGTH = 100
_HIGHEST = 1000
_MAX_BIASES = 1024
_MAX_CHOICES = 128
MAX_BEAMS = 16


class GenerationOptions(Options):
    prefix: str | None = None
    max_length: Count | None = None
    max_cache_bytes: Count | None = None
    prefix_cache: bool | Literal["shared"] = True
    speculation: bool = True
    # The folder of a small model that guesses tokens. It may be relative to the
    # model's.
    draft_model: Annotated[str, Field(min_length=1)] | None = None
    # The text of a template, which replaces those in the model's files.
    chat_template: Annotated[str, Field(min_length=1)] | None = None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Stop = Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]
_Name = Annotated[str, Field(max_length=1024)]
_Few = Field(max_length=_MAX_STOPS)
_Texts = Annotated[list[_Stop], _Few, BeforeValidator(_listed, str | list[str])]
_Ids = Annotated[list[NonNegativeInt], _Few, BeforeValidator(_listed, int | list[int])]
# MLServer's gRPC messages have no parameter for a float, so it may come as text.
_OR_TEXT = Strict(False), BeforeValidator(no_boolean)


_Penalty = Annotated[float, Field(ge=-2, le=2), *_OR_TEXT]


class _Schema(Parameters):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    # Hugging Face's client sends a schema here, with the type `json_object`.
    value: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema) or self.model_extra:
            raise ValueError("the type 'json_schema', and no other, has `json_schema`")
        if self.value and self.type != "json_object":
            raise ValueError("only the type 'json_object' has `value`")
        return self

    model_config = ConfigDict(extra="allow")


class StructuredOutputs(Parameters):
    """vLLM's key for the form of an answer."""

    model_config = ConfigDict(extra="forbid")

    definition: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    # Our JSON never has free white space.
    disable_any_whitespace: bool | None = None

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        rules = (
            self.definition,
            self.json_object,
            self.regex,
            self.choice,
            self.grammar,
        )
        if sum(rule is not None for rule in rules) != 1:
            raise ValueError(
                "expected one of json, json_object, regex, choice, grammar"
            )
        return self

    @property
    def constraint(self) -> Constraint:
        if self.regex is not None:
            return TextGrammar("regex", self.regex)
        if self.choice is not None:
            return TextGrammar("choice", json.dumps(self.choice))
        if self.grammar is not None:
            return TextGrammar("grammar", self.grammar)
        return {"type": "object"} if self.definition is None else self.definition


class GenerationParameters(Parameters):
    """A request's parameters, as it sent them.

    None leaves the choice to the model's files.
    """

    # Keys that we do not support are kept, as one may turn off a default of the model.
    model_config = ConfigDict(extra="allow")

    max_tokens: NonNegativeInt | None = None
    min_tokens: NonNegativeInt | None = None
    stop: _Texts = Field([])
    bad_words: _Texts = Field([])
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=_HIGHEST), *_OR_TEXT] | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: Annotated[float, Field(ge=0, le=1), *_OR_TEXT] | None = None
    min_p: Annotated[float, Field(ge=0, le=1), *_OR_TEXT] | None = None
    repetition_penalty: (
        Annotated[float, Field(ge=0.001, le=_HIGHEST), *_OR_TEXT] | None
    ) = None
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=_MAX_NGRAM_LENGTH)
    eos_token_id: _Ids = Field([])
    end_id: _Ids = Field([])
    forced_bos_token_id: NonNegativeInt | None = None
    ignore_eos: bool = False
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[
        Annotated[int, Strict(False), Field(ge=0)],
        Annotated[float, Field(ge=-100, le=100)],
    ] = Field({}, max_length=_MAX_BIASES)
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)
    length_penalty: Annotated[float, Field(ge=-10, le=10), *_OR_TEXT] | None = None
    early_stopping: bool | Literal["never"] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # A longer prompt loses its first tokens.
    truncate_prompt_tokens: TokenLimit | None = None
    # By default a text gets them. A chat's template writes its own.
    add_special_tokens: bool | None = None
    cache_salt: _Name | None = None
    prompt_cache_key: _Name | None = None
    user: _Name | int | None = None
    safety_identifier: _Name | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        _refuse_unsupported(values)
        return super().parse(_without_aliases(values))

    @property
    def answer_schema(self) -> Constraint | None:
        response_format = self.response_format
        if response_format is None or response_format.type == "text":
            return (
                self.structured_outputs.constraint if self.structured_outputs else None
            )
        if self.structured_outputs:
            raise InvalidRequest(
                "expected either `response_format` or `structured_outputs`"
            )
        if response_format.json_schema:
            return response_format.json_schema.definition
        return response_format.value or {"type": "object"}


# These are all the keys that a request may have. `use_cache` never changes the text.
KNOWN = frozenset({*GenerationParameters.model_fields, *ALIASES, *REFUSED, "use_cache"})


def _refuse_unsupported(values: Mapping[str, Any]) -> None:
    for key in sorted(REFUSED.keys() & values.keys()):
        if not is_off(values[key], REFUSED[key]):
            raise InvalidRequest(
                f"parameter {key!r} is not supported: leave it out",
                f"got {values[key]!r:.40}",
            )


def _without_aliases(values: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in values.items():
        name = ALIASES.get(key, key)
        is_absent = value is None or (name in _LISTS and value in ("", []))
        if not is_absent and merged.setdefault(name, value) != value:
            raise InvalidRequest(
                f"parameter {name!r} is given under two names, with different values"
            )
    return merged
