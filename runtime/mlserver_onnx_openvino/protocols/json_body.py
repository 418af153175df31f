"""A JSON request body as a dict, with its arrays of numbers left unparsed."""

import codecs
import re
import secrets
from typing import Any

import orjson

from np_gzip_core.limits import max_request_bytes, over_limit

from ..core.errors import InvalidRequest, TooLarge
from .json_numbers import NumberSpan
from .v2_request import MAX_TENSORS, check_key_count

# In valid JSON this never matches inside a string, where quotes are escaped.
_DATA = re.compile(rb'"data"\s*:\s*(\[)\s*(")?')
_END_OF_ARRAY = re.compile(rb"\s*\]")
_PLACEHOLDER = secrets.token_hex(8).encode()
# About what Python needs to hold one parsed value.
_BYTES_PER_VALUE = 64
# Parsing holds the GIL, for about half a second for each million keys.
_MOST_KEYS_IN_ALL = 1 << 18
# Python cannot even print a value that is nested very deeply.
_DEEPEST = 64
_CONTAINERS = frozenset({dict, list})


def parse_object(body: bytes) -> dict[str, Any]:
    """Every value as a Python object."""
    allowed = max_request_bytes() // _BYTES_PER_VALUE
    if len(body) > allowed and sum(map(body.count, b",[{")) > allowed:
        raise TooLarge(
            over_limit(f"the JSON, at {_BYTES_PER_VALUE} bytes a value once parsed,")
        )
    if len(body) > _MOST_KEYS_IN_ALL and _count_keys(body) > _MOST_KEYS_IN_ALL:
        raise InvalidRequest(f"the JSON has over {_MOST_KEYS_IN_ALL} keys in all")
    try:
        parsed = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 12) : error.pos + 20]
        detail = f"near {near!r}" if near else ""
        raise InvalidRequest(
            f"the body is not valid JSON: {error.msg}", detail
        ) from None
    if type(parsed) is not dict:
        raise InvalidRequest("expected a JSON object as the body")
    # A body with few brackets and colons cannot pass either limit.
    if sum(map(body.count, b"[{:")) > _DEEPEST:
        _check_structure(parsed)
    return parsed


def _count_keys(body: bytes) -> int:
    """At most their number. A quote that is escaped or starts a string ends no key."""
    if (count := body.count(b'":')) > _MOST_KEYS_IN_ALL:
        count -= sum(body.count(before + b'":') for before in (b"\\", b",", b" ", b"["))
    return count


def _check_structure(message: dict[str, Any]) -> None:
    level: list[Any] = [message]
    for _ in range(_DEEPEST):
        inner = []
        for holder in level:
            if type(holder) is dict:
                check_key_count(holder)
                holder = holder.values()
            if not _CONTAINERS.isdisjoint(map(type, holder)):
                inner += [value for value in holder if type(value) in _CONTAINERS]
        if not (level := inner):
            return
    raise InvalidRequest(f"the JSON is nested beyond the limit of {_DEEPEST} levels")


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
    """What surrounds the values in a body from which `cut_data` took one tensor's."""

    def __init__(self, rest: bytes) -> None:
        before, _, after = rest.partition(b'"%b0"' % _PLACEHOLDER)
        self._before = before + b"["
        self._after = b"]" + after

    def value_in(self, body: bytes) -> Any:
        """What `cut_data` would take from a body that has this frame too, or None."""
        if not (body.startswith(self._before) and body.endswith(self._after)):
            return None
        inside = len(self._before)
        end = len(body) - len(self._after) + 1
        if body[inside : inside + 1] == b'"':
            value, found_end = _one_string(body, inside - 1, inside + 1)
            return value if found_end == end else None
        # Without a string there is no further key. `NumberSpan` refuses anything else.
        if inside >= end or body.find(b'"', inside, end) >= 0:
            return None
        return NumberSpan(body, inside - 1, end, body.find(b"[", inside, end) >= 0)


def parse_v2(body: bytes, rest: bytes, values: list[Any]) -> dict[str, Any]:
    """As `parse_object`, given what `cut_data` has made of the body."""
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
    """The array at `start` and the index after it, or 0 if it is not all numbers."""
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
    """The array at `start` and the index after it, or 0 if it is not one string."""
    if closing := _END_OF_ARRAY.match(body, body.find(b'"', inside) + 1):
        try:
            return orjson.loads(memoryview(body)[start : closing.end()]), closing.end()
        except orjson.JSONDecodeError:
            pass  # The quote was an escaped one, or the whole body is invalid.
    return None, 0
