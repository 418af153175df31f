"""Works out a `ToolFormat` from the text that a template writes for sample calls."""

import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .formats import (
    SLOT,
    JsonArguments,
    JsonCall,
    Keywords,
    Tags,
    ToolFormat,
    is_tag,
    pieces,
)

NAMES = ("sample_tool", "second_tool")
IDS = ("sample123", "second456")
ARGUMENTS = {"key_a": "sample text", "key_b": 7351, "key_c": [7352]}
_DECODER = json.JSONDecoder()
_KEYWORDS = re.compile(
    r"([({])key_a([=:])(\S+)sample text\3,\s*key_b\W+7351\W+key_c\W+7352\]([)}])"
)
_TAGS = re.compile(
    r"(.*?)key_a(.+?)sample text(.+?)key_b(.+?)7351.+?key_c(.+?)\[7352\]", re.DOTALL
)


class _Call(NamedTuple):
    """A call, and where it stands in a text."""

    syntax: JsonCall | JsonArguments | Keywords | Tags
    middle: str
    start: int
    end: int


def learn(one: str, two: str | None, turn_ends: Sequence[str]) -> ToolFormat | None:
    """`one` and `two` start with an answer that has so many calls, and go on after it.

    The model writes nothing after any of `turn_ends`. This returns None if it finds no
    call.
    """
    call = _find_call(one, NAMES[0])
    if call is None:
        return None
    separator = _separator(two) if two else None
    closing = _closing(one[call.end :], separator or "", turn_ends)
    opening = one[: call.start].lstrip()
    if any(mark in opening + call.middle for mark in turn_ends):
        return None
    if separator and any(mark in separator for mark in turn_ends):
        separator = None
    return ToolFormat(
        call.syntax,
        _with_slots(opening),
        separator and _with_slots(separator),
        _with_slots(closing.rstrip()),
        _with_slots(call.middle),
    )


def common_start(a: str, b: str) -> str:
    """Returns the pieces that both texts start with, so that no tag is cut."""
    same = map(operator.eq, pieces(a), pieces(b))
    return "".join(pieces(a)[: sum(itertools.takewhile(bool, same))])


def _common_end(a: str, b: str) -> str:
    same = map(operator.eq, pieces(a)[::-1], pieces(b)[::-1])
    count = sum(itertools.takewhile(bool, same))
    return "".join(pieces(a)[-count:]) if count else ""


def _closing(after: str, separator: str, turn_ends: Sequence[str]) -> str:
    """If no known mark ends the turn, the first tag that follows no other call does."""
    ends = [at for mark in turn_ends if (at := after.find(mark)) >= 0]
    if ends:
        return after[: min(ends)]
    own = itertools.takewhile(lambda p: p in separator or not is_tag(p), pieces(after))
    return "".join(own)


def _separator(text: str) -> str | None:
    first = _find_call(text, NAMES[0])
    rest = text[first.end :] if first else ""
    second = _find_call(rest, NAMES[1])
    return rest[: second.start] if second else None


def _find_call(text: str, name: str) -> _Call | None:
    start = text.find(name)
    if start < 0:
        return None
    after_name = start + len(name)
    for value, at, end in _json_objects(text):
        values = list(value.values())
        if name in values and ARGUMENTS in values:
            keys = [list(value)[values.index(each)] for each in (name, ARGUMENTS)]
            return _Call(JsonCall(*keys), "", at, end)
        if value == ARGUMENTS and at > start:
            return _Call(JsonArguments(), text[after_name:at], start, end)
    if match := _KEYWORDS.match(text, after_name):
        opening, assignment, quote, closing = match.groups()
        quote = quote if len(quote) > 1 else ""
        syntax = Keywords(opening + closing, assignment, quote)
        return _Call(syntax, "", start, match.end())
    if match := _TAGS.match(text, after_name):
        return _tagged_call(match, start)
    return None


def _json_objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    for brace in re.finditer("{", text):
        try:
            value, end = _DECODER.raw_decode(text, brace.start())
        except ValueError:
            continue
        yield value, brace.start(), end


def _tagged_call(match: re.Match[str], start: int) -> _Call | None:
    after_name, before_text, between, before_number, before_list = match.groups()
    before_key = _common_end(after_name, between)
    after_value = between.removesuffix(before_key)
    if not all(mark.strip() for mark in (before_key, before_text, after_value)):
        return None
    # Some templates name each value's type.
    both = zip(pieces(before_number), pieces(before_list), strict=False)
    before_json = "".join(a if a == b else SLOT for a, b in both)
    tags = Tags(before_key, before_text, before_json, after_value)
    end = match.end() + len(common_start(match.string[match.end() :], after_value))
    return _Call(tags, after_name.removesuffix(before_key), start, end)


def _with_slots(mark: str) -> str:
    """Replaces what belongs to the sample: ids, numbers and a repeated name."""
    return "".join(
        SLOT if piece in (*IDS, *NAMES) or piece.isdigit() else piece
        for piece in pieces(mark)
    )
