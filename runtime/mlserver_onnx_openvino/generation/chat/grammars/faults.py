"""Finds the keywords of a schema that llguidance cannot enforce, and says why."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .rules import Schema
from .schemas import subschemas

# This compiles a schema, and returns the library's error or nothing.
Check = Callable[[Schema], str]
# Whether one of these can be enforced does not depend on the rest of its schema.
_SUSPECTS = (
    *("pattern", "format", "patternProperties", "propertyNames", "uniqueItems"),
    *("not", "if", "then", "else", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# The library's errors go on with an excerpt of our grammar, which callers never saw.
_EXCERPT = re.compile(r"^at \d+\(\d+\): |\n.*", re.DOTALL)
# For a regular expression, the cause comes after the excerpt.
_REGEX_CAUSE = re.compile(r"regex parse error.*?^error: ([^\n]*)", re.DOTALL | re.M)
# By a word of the library's message, where that would not help a caller.
_CAUSES = {
    "coerce_one_of": "the alternatives of a oneOf may overlap: use anyOf",
    "NoExtensionBias": "no text fits it",
}


class Fault(NamedTuple):
    holder: Schema
    keyword: str
    cause: str


def cause_of(error: str) -> str:
    if regex := _REGEX_CAUSE.search(error):
        return regex[1]
    cause = _EXCERPT.sub("", error)
    return next((text for word, text in _CAUSES.items() if word in cause), cause)[:300]


def faults(root: Schema, check: Check) -> Iterator[Fault]:
    for schema in subschemas(root):
        for keyword in _SUSPECTS:
            if keyword in schema and (error := check({keyword: schema[keyword]})):
                yield Fault(schema, keyword, cause_of(error))


def explain(root: Schema, check: Check) -> str | None:
    """Names the first keyword that cannot be enforced, and its place."""
    for holder, keyword, cause in faults(root, check):
        pointer = next(path for path, part in _parts(root, "#") if part is holder)
        return f"`{keyword}` at {pointer:.200}: {cause}"
    return None


def relaxed(root: Schema, check: Check) -> Schema:
    """Returns as much of a tool's schema as can be enforced. This changes `root`."""
    if not check(root):
        return root
    for holder, keyword, _ in list(faults(root, check)):
        del holder[keyword]
    for schema in subschemas(root):
        if "oneOf" in schema:
            schema.setdefault("anyOf", schema.pop("oneOf"))
    return {"type": "object"} if check(root) else root


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(part, f"{path}/{key}")
