"""Reads the parameters of a request. A `null` means the default."""

import re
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
