"""Cuts the tensors' values out of a JSON body, so that Python need not parse them."""

import re
import secrets
from typing import Any

import orjson

from ...core.errors import InvalidRequest
from ..json_body import parse_object
from .json_numbers import NumberSpan
from .request import MAX_TENSORS

# In valid JSON this never matches inside a string, where quotes are escaped.
_DATA = re.compile(rb'"data"\s*:\s*(\[)\s*(")?')
_END_OF_ARRAY = re.compile(rb"\s*\]")
_PLACEHOLDER = secrets.token_hex(8).encode()


def cut_data(body: bytes) -> tuple[bytes, list[Any]]:
    """Take the tensors' values out of a body, leaving a placeholder for each.

    The values are a `NumberSpan`, or a list of one string as `np_gzip` has it. Any
    other kind of data stays in the body.
    """
    values: list[Any] = []
    rest = []
    position = 0
    match = _DATA.search(body)
    for _ in range(MAX_TENSORS + 1):
        if match is None:
            break
        start = match.start(1)
        value, end = (_one_string if match[2] else _numbers)(body, start, match.end())
        if end:
            rest += [body[position:start], b'"%b%d"' % (_PLACEHOLDER, len(values))]
            values.append(value)
            position = end
        match = _DATA.search(body, end or start)
    rest.append(body[position:])
    return b"".join(rest), values


class Frame:
    """The bytes around the values, in a body from which `cut_data` took one tensor."""

    def __init__(self, rest: bytes) -> None:
        before, _, after = rest.partition(b'"%b0"' % _PLACEHOLDER)
        self._before = before + b"["
        self._after = b"]" + after

    def value_in(self, body: bytes) -> Any:
        """Returns what `cut_data` would take from the body, or None if its frame
        differs.
        """
        if not (body.startswith(self._before) and body.endswith(self._after)):
            return None
        inside = len(self._before)
        end = len(body) - len(self._after) + 1
        if body[inside : inside + 1] == b'"':
            value, string_end = _one_string(body, inside - 1, inside + 1)
            return value if string_end == end else None
        # Without a string, there can be no other key. `NumberSpan` refuses anything but
        # numbers.
        if inside >= end or body.find(b'"', inside, end) >= 0:
            return None
        return NumberSpan(body, inside - 1, end, body.find(b"[", inside, end) >= 0)


def parse_v2(body: bytes, rest: bytes, values: list[Any]) -> dict[str, Any]:
    """Parses a body like `parse_object`, given the results of `cut_data` for it."""
    if not values:
        return parse_object(body)
    try:
        message = parse_object(rest)
    except InvalidRequest as error:
        detail = re.sub("[0-9a-f]{6,}", "...", error.detail)
        raise InvalidRequest(error.message, detail) from None
    unused = {f"{_PLACEHOLDER.decode()}{n}": value for n, value in enumerate(values)}
    inputs = message.get("inputs")
    for entry in inputs if type(inputs) is list else ():
        if (
            type(entry) is dict
            and type(data := entry.get("data")) is str
            and data in unused
        ):
            entry["data"] = unused.pop(data)
    # A value that is left over came from a "data" key outside the inputs. Parsing the
    # whole body again restores it.
    return parse_object(body) if unused else message


def _numbers(body: bytes, start: int, inside: int) -> tuple[NumberSpan | None, int]:
    """Returns the array at `start` and the index after it.

    The index is 0 if it is not all numbers.
    """
    quote = body.find(b'"', inside)
    stop = len(body) if quote < 0 else quote
    if (brace := body.find(b"}", inside, stop)) >= 0:
        stop = brace
    end = body.rfind(b"]", inside, stop) + 1
    if not end or body.find(b"{", inside, stop) >= 0:
        return None, 0
    is_nested = body.find(b"[", inside, stop) >= 0
    if is_nested and body.count(b"[", start, stop) != body.count(b"]", start, stop):
        return None, 0
    return NumberSpan(body, start, end, is_nested), end


def _one_string(body: bytes, start: int, inside: int) -> tuple[list[str] | None, int]:
    """Returns the array at `start` and the index after it.

    The index is 0 if it is not one string.
    """
    if closing := _END_OF_ARRAY.match(body, body.find(b'"', inside) + 1):
        try:
            return orjson.loads(memoryview(body)[start : closing.end()]), closing.end()
        except orjson.JSONDecodeError:
            pass  # The quote was an escaped one, or the whole body is invalid.
    return None, 0
