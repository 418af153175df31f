"""Prepares a JSON schema for llguidance, and checks finished texts against it.

llguidance allows a few texts that a schema forbids. `prepare` closes the gaps that we
know of, and `Validator` catches any others.
"""

import contextlib
import decimal
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jsonschema
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from ....core.errors import InvalidRequest
from .rules import Schema

# OpenAI's limit too. The time to compile grows with the square of this.
_MAX_PROPERTIES = 5000
# llguidance reads numbers as doubles, which hold whole numbers exactly up to here.
_MAX_EXACT_INTEGER = 2**53
# llguidance's formats allow the year 0, 29 February in any year, and leap seconds.
_YEAR = "^.{0,3}[1-9]"
_LEAP_YEAR = "..(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = f"^(.{{5}}(0[13-9]|1)|.{{8}}([013]|2[0-8])|{_LEAP_YEAR})"
_FORMAT_PATTERNS = {
    "date": (_YEAR, _DAY),
    "date-time": (_YEAR, _DAY, "^.{17}[0-5]"),
    "time": ("^.{6}[0-5]",),
}
# An exclusive bound is replaced by one that is this share of the range further in.
_BOUND_MARGIN = 1e-6
# The grammar is itself a regular expression engine, and Python's has another dialect.
_VALIDATOR = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"pattern": lambda *_: ()}
)


def prepare(schemas: Mapping[str | None, Schema], loose: Collection[str] = ()) -> None:
    """Changes the schemas of one request in place, or refuses them.

    Each is under a tool's name or under None. The `loose` ones may be inexact.
    """
    properties = 0
    try:
        for name, root in schemas.items():
            for schema in subschemas(root):
                properties += len(schema.get("properties", ()))
                if name not in loose:
                    _refuse_inexact_numbers(schema)
                _tighten(schema)
    except (AttributeError, TypeError) as error:
        raise InvalidRequest(
            "the schema is malformed", f"because of: {error}"
        ) from None
    if properties > _MAX_PROPERTIES:
        raise InvalidRequest(
            f"expected at most {_MAX_PROPERTIES} `properties` in the request's "
            f"schemas, got {properties}"
        )


def subschemas(root: Schema) -> Iterator[Schema]:
    """Each is in the form of draft 2020-12 by the time that it is yielded."""
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict):
            _upgrade(schema)
            pending += DRAFT202012.subresources_of(schema)
            yield schema


def _upgrade(schema: Schema) -> None:
    """Rewrites the older forms that llguidance takes in any draft."""
    schema.pop("$schema", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema["items"] = schema.pop("additionalItems", True)
        if not isinstance(schema["items"], dict | bool):
            raise TypeError("`additionalItems` must be a schema")
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        if isinstance(schema.get(exclusive), bool):
            is_exclusive = schema.pop(exclusive)
            if is_exclusive and bound in schema:
                schema[exclusive] = schema.pop(bound)


def _refuse_inexact_numbers(schema: Schema) -> None:
    for keyword in ("enum", "const"):
        pending = [schema.get(keyword)]
        while pending:
            value = pending.pop()
            if isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, int | float) and abs(value) > _MAX_EXACT_INTEGER:
                raise InvalidRequest(
                    f"the schema cannot be enforced: `{keyword}` has a number beyond "
                    "2^53, which would be rounded. Make it a string"
                )


def _tighten(schema: Schema) -> None:
    for pattern in _FORMAT_PATTERNS.get(schema.get("format", ""), ()):
        schema.setdefault("allOf", []).append({"pattern": pattern})
    low: Any = schema.get("exclusiveMinimum", schema.get("minimum", -math.inf))
    high: Any = schema.get("exclusiveMaximum", schema.get("maximum", math.inf))
    if not 0 < high - low < 1:
        return
    # In a range this narrow, llguidance allows a whole number that is excluded.
    margin = float(f"{(high - low) * _BOUND_MARGIN:.0e}")
    if "exclusiveMinimum" in schema and low >= 0 and low % 1 == 0:
        schema["minimum"] = max(low + margin, schema.get("minimum", low))
    if "exclusiveMaximum" in schema and high <= 0 and high % 1 == 0:
        schema["maximum"] = min(high - margin, schema.get("maximum", high))


class Validator:
    """For a schema that `prepare` has seen. It reads numbers as exact decimals."""

    def __init__(self, schema: Schema) -> None:
        # An empty registry keeps the library from fetching a reference.
        self._validator = _VALIDATOR(
            _parse(json.dumps(schema)),
            format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER,
            registry=Registry(),
        )

    def check(self, text: str) -> None:
        """Raises `InvalidRequest` with the keyword that the text breaks."""
        try:
            value = _parse(text)
        except ValueError:
            raise InvalidRequest(
                "the schema could not be enforced: the model's text is not JSON"
            ) from None
        error = None
        # Python cannot compile some `patternProperties` that the grammar has enforced.
        with contextlib.suppress(re.error), decimal.localcontext(prec=1000):
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        if error:
            raise InvalidRequest(
                f"the schema's `{error.validator}` could not be enforced: relax it",
                f"as the model wrote {error.instance!s:.80} at {error.json_path:.200}",
            )


def _parse(text: str) -> Any:
    return json.loads(text, parse_float=decimal.Decimal)
