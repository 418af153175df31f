"""Reads the parameters of a request. A `null` means the default."""

from collections.abc import Mapping
from typing import Any

from .errors import InvalidRequest


def flag(parameters: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = parameters.get(key)
    if value is None:
        return default
    if type(value) is not bool:
        raise InvalidRequest(
            f"parameter {key!r}: expected true or false, got {value!r:.40}"
        )
    return value


def whole_number(parameters: Mapping[str, Any], key: str, default: int) -> int:
    value = parameters.get(key)
    if value is None:
        return default
    if type(value) is not int or value < 1:
        raise InvalidRequest(
            f"parameter {key!r}: expected a whole number from 1 up, got {value!r:.40}"
        )
    return value
