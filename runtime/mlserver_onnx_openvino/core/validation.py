"""Puts pydantic's errors into the words of our other messages."""

import re
from typing import NamedTuple

from pydantic import ValidationError

# pydantic adds the name of a union's alternative to the path, such as `list[str]`,
# `constrained-int` or the name of a class.
_UNION_ALTERNATIVE = re.compile(r"str|int|float|bool|_?[A-Z]\w*|\w+\[.*\]|[a-z]+-.*")


class Violation(NamedTuple):
    """What is wrong with one value."""

    # The top-level key, which is empty if the error is about the whole object.
    key: str
    # The way from that key to the value, such as `[0].role`.
    subpath: str
    problem: str
    # Such as `got 7`. It is empty if the value is missing.
    got: str


def first_violation(error: ValidationError) -> Violation:
    # A union reports an error for each alternative. The deepest is the relevant one.
    details = max(error.errors(), key=lambda each: len(each["loc"]))
    key, *inner = details["loc"] or [""]
    subpath = ""
    for number, part in enumerate(inner, 1):
        is_users_key = number == len(inner) and details["type"] == "extra_forbidden"
        if isinstance(part, int):
            subpath += f"[{part}]"
        elif is_users_key or not _UNION_ALTERNATIVE.fullmatch(part):
            subpath += f".{part}"
    problem = details["msg"].removeprefix("Value error, ")
    problem = problem.replace("Input should be", "expected")
    got = "" if details["type"] == "missing" else f"got {details['input']!r:.80}"
    return Violation(str(key), subpath, problem, got)


def describe_invalid(error: ValidationError, place: str = "") -> str:
    """Describes an error in a settings file. `place` is the path of its object."""
    key, subpath, problem, got = first_violation(error)
    path = ".".join(filter(None, [place, key + subpath]))
    message = f"{problem}, {got}" if got else problem
    return f"{path}: {message}" if path else message
