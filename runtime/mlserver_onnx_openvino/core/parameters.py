"""Reads the parameters of a request. A `null` means the default."""

from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from .errors import InvalidRequest, unknown_key
from .validation import first_violation

# These belong to the protocol or identify the caller, and never change an answer.
_HARMLESS = frozenset(
    {
        *("id", "raw", "content_type", "headers", "binary_data_output", "stream"),
        *("sequence_id", "sequence_start", "sequence_end", "priority", "timeout"),
        *("triton_enable_empty_final_response", "request_id", "user", "metadata"),
    }
)
# TensorRT-LLM's clients send these with every `text_input`. They control sampling, so a
# model that generates nothing ignores them.
_WITH_ANY_TEXT = frozenset(
    {
        *("max_tokens", "temperature", "top_k", "top_p", "bad_words", "stop_words"),
        *("end_id", "pad_id", "pad_token_id"),
    }
)


def _token_limit(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError("expected a number above 0, or -1 for the model's own length")
    return count


# The type of vLLM's `truncate_prompt_tokens`.
TokenLimit = Annotated[int, AfterValidator(_token_limit)]


class Parameters(BaseModel):
    """The base for a task's request parameters. It ignores all other keys."""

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
    """Refuses a key that nothing reads, as it is probably a misspelt parameter or
    input.
    """
    ignored = _HARMLESS | _WITH_ANY_TEXT if "text_input" in inputs else _HARMLESS
    for key, value in parameters.items():
        if not (value is None or key in known or key in ignored):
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
