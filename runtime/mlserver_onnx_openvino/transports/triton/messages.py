"""Triton's messages as its REST routes have them, and the parameters of a load."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import InvalidRequest
from ...core.tensors import listed


def as_json(message: Any) -> dict[str, Any]:
    """Converts a message with all its scalars, even unset ones.

    protobuf's own conversion would put 64-bit integers in quotes.
    """
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            inner = field.message_type.fields_by_name["value"]
            result[field.name] = {
                key: _value(inner, value[key]) for key in sorted(value)
            }
        elif not (field.has_presence or isinstance(value, str | int | float)):
            result[field.name] = [_value(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = _value(field, value)
    return result


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    return as_json(value) if field.message_type else value


def refuse_parameters(action: str, parameters: Mapping[str, Any]) -> None:
    """Refuses a config or files that come with the request.

    Triton loads those, and we do not.
    """
    if keys := [key for key, value in parameters.items() if value is not False]:
        raise InvalidRequest(
            f"{action} parameters are not supported, got {listed(sorted(keys))}: "
            "change the model's folder instead, and name each model by itself"
        )
