"""Parses a JSON request body within limits, and writes JSON replies."""

import codecs
from collections.abc import Sized
from typing import Any

import orjson

from np_gzip_core.limits import max_request_bytes, over_limit

from ..core.errors import InvalidRequest, TooLarge

# About what Python needs to hold one parsed value.
_BYTES_PER_VALUE = 64
# Parsing holds the GIL, for about half a second for each million keys.
_MAX_TOTAL_KEYS = 1 << 18
# Python cannot even print a value that is nested very deeply.
_DEEPEST = 64
# This limits one object. A flat request has a key for each input and each parameter.
_MAX_KEYS = 1 << 14
_CONTAINERS = frozenset({dict, list})


def parse_object(body: bytes) -> dict[str, Any]:
    """Parses a body in full, or refuses it if it is past a limit."""
    allowed = max_request_bytes() // _BYTES_PER_VALUE
    if len(body) > allowed and sum(map(body.count, b",[{")) > allowed:
        raise TooLarge(
            over_limit(f"the JSON, at {_BYTES_PER_VALUE} bytes a value once parsed,")
        )
    if len(body) > _MAX_TOTAL_KEYS and _count_keys(body) > _MAX_TOTAL_KEYS:
        raise InvalidRequest(f"the JSON has over {_MAX_TOTAL_KEYS} keys in all")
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
    """Returns an upper bound on the number of keys.

    An escaped or opening quote ends no key.
    """
    if (count := body.count(b'":')) > _MAX_TOTAL_KEYS:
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


def check_key_count(members: Sized) -> None:
    if len(members) > _MAX_KEYS:
        raise InvalidRequest(
            f"an object has {len(members)} keys, over the limit of {_MAX_KEYS}"
        )


def dumps(message: Any) -> bytes:
    return orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
