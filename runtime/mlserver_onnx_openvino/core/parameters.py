"""Reads the parameters of a request. A `null` means the default."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import InvalidRequest, unknown_key
from .validation import first_violation

# These are for the protocol or say who asks, and never change an answer.
_HARMLESS = frozenset(
    {
        *("id", "raw", "content_type", "headers", "binary_data_output", "stream"),
        *("sequence_id", "sequence_start", "sequence_end", "priority", "timeout"),
        *("triton_enable_empty_final_response", "request_id", "user", "metadata"),
    }
)
# TensorRT-LLM's clients send these with every `text_input`. They choose the tokens of
# a generator, and so mean nothing to a model that makes none.
_WITH_ANY_TEXT = frozenset(
    {
        *("max_tokens", "temperature", "top_k", "top_p", "bad_words", "stop_words"),
        *("end_id", "pad_id", "pad_token_id"),
    }
)


class Parameters(BaseModel):
    """The request parameters that a task reads. It leaves all other keys alone."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Raises `InvalidRequest` with the name of the parameter that is wrong."""
        present = {key: value for key, value in values.items() if value is not None}
        try:
            return cls.model_validate(present)
        except ValidationError as error:
            key, subpath, problem, got = first_violation(error)
        field = cls.model_fields.get(key)
        if field and field.description:
            problem = f"expected {field.description}"
            subpath = ""
        raise InvalidRequest(f"parameter {key + subpath!r:.80}: {problem}", got)


def refuse_unknown(
    parameters: Mapping[str, Any], known: Set[str], inputs: Sequence[str]
) -> None:
    """A key that nothing reads is most likely a misspelt parameter or input."""
    passing = _HARMLESS | _WITH_ANY_TEXT if "text_input" in inputs else _HARMLESS
    for key, value in parameters.items():
        if not (value is None or key in known or key in passing):
            if key in inputs:
                raise InvalidRequest(f"{key!r} is an input, but came as a parameter")
            raise InvalidRequest(unknown_key("the request", key, [*known, *inputs]))


def flag(parameters: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = parameters.get(key)
    if value is None:
        return default
    if type(value) is not bool:
        raise InvalidRequest(
            f"parameter {key!r}: expected true or false, got {value!r:.40}"
        )
    return value
