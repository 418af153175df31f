"""What a tool's schema says of one argument.

Between tags, a string has no quotes. So only the schema tells `7` from `"7"`.
"""

import json
from typing import Any

from .values import as_json, escaped

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# These keywords never rule out a value.
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
# References may lead in a circle, or to the same schema in countless ways.
_MAX_SCHEMAS = 256


def property_of(root: dict[str, Any], key: str) -> dict[str, Any]:
    """The schema of an argument. It is empty if the tool does not describe that."""
    properties = root.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    if not isinstance(schema, dict):
        return {}
    if schema.keys() - _ANNOTATIONS == {"$ref"}:
        return _referred(root, schema["$ref"]) or schema
    return schema


def is_free_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" and schema.keys() <= _ANNOTATIONS


def text_choices(schema: dict[str, Any]) -> list[str]:
    """Returns the only values that the schema allows, if they are all strings."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(choices, list) and all(isinstance(each, str) for each in choices):
        return choices
    return []


def typed(text: str, schema: dict[str, Any], root: dict[str, Any]) -> str:
    """Returns an unquoted value as JSON: a string, unless it fits another type."""
    allowed = _types(schema, root)
    written = as_json(text)
    if written is not None and text not in text_choices(schema):
        kind = _TYPES[type(json.loads(written, parse_int=float))]
        if kind in allowed or "string" not in allowed:
            return written
    return f'"{escaped(text)}"'


def _types(schema: dict[str, Any], root: dict[str, Any]) -> set[str]:
    names: set[str] = set()
    pending: list[Any] = [schema]
    for _ in range(_MAX_SCHEMAS):
        part = pending.pop() if pending else None
        if not isinstance(part, dict):
            continue
        names.update(map(str, _as_list(part.get("type", []))))
        values = [part["const"]] if "const" in part else _as_list(part.get("enum", []))
        names.update(_TYPES[type(value)] for value in values)
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(part.get(keyword, []))
        if "$ref" in part:
            pending.append(_referred(root, part["$ref"]))
    return {"number" if name == "integer" else name for name in names}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _referred(root: dict[str, Any], reference: object) -> dict[str, Any]:
    """Follows a reference such as `#/$defs/City`."""
    target: Any = root
    for key in str(reference).split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}
