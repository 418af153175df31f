"""Reads the parameters of a request. A `null` means the default."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from .errors import InvalidRequest
from .settings import unknown_key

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


def whole_number(
    parameters: Mapping[str, Any],
    key: str,
    default: int,
    least: int = 1,
    most: int | None = None,
) -> int:
    value = parameters.get(key)
    if value is None:
        return default
    if type(value) is not int or value < least or (most is not None and value > most):
        end = "up" if most is None else f"to {most}"
        raise InvalidRequest(
            f"parameter {key!r}: expected a whole number from {least} {end}, "
            f"got {value!r:.40}"
        )
    return value


def number(
    parameters: Mapping[str, Any], key: str, default: float, least: float, most: float
) -> float:
    value = parameters.get(key)
    if value is None:
        return default
    # MLServer's gRPC messages have no parameter for a float, so it may come as text.
    if type(value) is str and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", value):
        value = float(value)
    if type(value) not in (int, float) or not least <= value <= most:
        raise InvalidRequest(
            f"parameter {key!r}: expected a number from {least} to {most}, "
            f"got {value!r:.40}"
        )
    return float(value)
