"""A JSON request body as a dict, with its arrays of numbers left unparsed."""

import codecs
import re
import secrets
from typing import Any

import orjson

from np_gzip_core.limits import max_request_bytes, over_limit

from ..core.errors import InvalidRequest, TooLarge
from .json_numbers import NumberSpan
from .v2_request import MAX_TENSORS

# In valid JSON this never matches inside a string, where quotes are escaped.
_DATA = re.compile(rb'"data"\s*:\s*\[')
_PLACEHOLDER = secrets.token_hex(8)
# About what Python needs to hold one parsed value.
_BYTES_PER_VALUE = 64


def parse_object(body: bytes) -> dict[str, Any]:
    """Every value as a Python object."""
    allowed = max_request_bytes() // _BYTES_PER_VALUE
    if len(body) > allowed and sum(map(body.count, b",[{")) > allowed:
        raise TooLarge(
            over_limit(f"the JSON, at {_BYTES_PER_VALUE} bytes a value once parsed,")
        )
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
    return parsed


def parse_v2(body: bytes) -> dict[str, Any]:
    """As `parse_object`, but an input's `data` may be a `NumberSpan`."""
    spans: dict[str, NumberSpan] = {}
    rest, position = [], 0
    match = _DATA.search(body)
    for _ in range(MAX_TENSORS + 1):
        if match is None:
            break
        start = match.end() - 1
        end = _end_of_numbers(body, start)
        if end:
            key = f"{_PLACEHOLDER}{len(spans)}"
            spans[key] = NumberSpan(body, start, end)
            rest += [body[position:start], b'"%b"' % key.encode()]
            position = end
        match = _DATA.search(body, end or start)
    if not spans:
        return parse_object(body)
    try:
        message = parse_object(b"".join([*rest, body[position:]]))
    except InvalidRequest as error:
        detail = re.sub("[0-9a-f]{6,}", "...", error.detail)
        raise InvalidRequest(error.message, detail) from None
    inputs = message.get("inputs")
    for entry in inputs if type(inputs) is list else ():
        if (
            type(entry) is dict
            and type(data := entry.get("data")) is str
            and data in spans
        ):
            entry["data"] = spans.pop(data)
    # A span that is left over came from a "data" key outside the inputs. Parsing the
    # whole body again restores it.
    return parse_object(body) if spans else message


def _end_of_numbers(body: bytes, start: int) -> int:
    """The index after the array at `start`, or 0 if it is not all numbers."""
    quote = body.find(b'"', start)
    stop = len(body) if quote < 0 else quote
    if (brace := body.find(b"}", start, stop)) >= 0:
        stop = brace
    end = body.rfind(b"]", start, stop) + 1
    if not end or body.find(b"{", start, stop) >= 0:
        return 0
    is_nested = body.find(b"[", start + 1, stop) >= 0
    if is_nested and body.count(b"[", start, stop) != body.count(b"]", start, stop):
        return 0
    return end
