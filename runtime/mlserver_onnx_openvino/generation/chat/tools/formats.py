"""Describes the form in which a model writes tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# In a mark, this stands for a word that varies, such as a call's id or its number.
SLOT = "\ue000"
# Marks are compared piece by piece, so that none is ever cut within a tag.
_PIECE = re.compile(rf"<[^<>\s{SLOT}]+>|\[/?[A-Z_]+\]|\w+|\s+|.")
_TRIGGER = re.compile(rf"[^\s{SLOT}]*")


def pieces(mark: str) -> list[str]:
    """Splits a mark into its tags, words, white space and signs."""
    return _PIECE.findall(mark)


def is_tag(piece: str) -> bool:
    return piece.startswith(("<", "[")) and len(piece) > 1


def trigger_of(mark: str) -> str:
    """The start of a mark, by which it is found in a text."""
    first, *_ = pieces(mark.lstrip()) or [""]
    if is_tag(first):
        return first
    start = _TRIGGER.match(mark.lstrip())
    assert start
    return start[0]


@dataclass(frozen=True)
class JsonCall:
    """A call is one JSON object, which has the tool's name and its arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class JsonArguments:
    """The tool's name is followed by its arguments as a JSON object."""


@dataclass(frozen=True)
class Keywords:
    """The arguments have bare keys, as in `f(city="Oslo")`."""

    brackets: str = "()"
    assignment: str = "="
    # A mark that stands on both sides of a string, in place of quotes.
    quote: str = ""


@dataclass(frozen=True)
class Tags:
    """Each argument stands between marks, and a string has no quotes."""

    before_key: str
    # One of these two follows the key. Only some templates make them differ.
    before_text: str
    before_json: str
    after_value: str


@dataclass(frozen=True)
class ToolFormat:
    """Calls stand between `opening` and `closing`, and `separator` joins them."""

    syntax: JsonCall | JsonArguments | Keywords | Tags
    # Without an opening, the calls must start the answer.
    opening: str
    # This is None if the template writes only one call in a turn.
    separator: str | None
    closing: str
    # This stands between the name and the arguments, except in a `JsonCall`.
    middle: str = ""

    @property
    def marks(self) -> str:
        """All of the marks in one text, in which to look for special tokens."""
        own = [self.opening, self.separator or "", self.closing, self.middle]
        return " ".join([*own, *vars(self.syntax).values()])

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Writes calls, each of which is a name and its arguments."""
        texts = [self._call(name, arguments) for name, arguments in calls]
        opening, separator, closing = (
            _filled(mark) for mark in (self.opening, self.separator or "", self.closing)
        )
        return opening + separator.join(texts) + closing

    def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        match self.syntax:
            case JsonCall(name_key, arguments_key):
                return _json({name_key: name, arguments_key: arguments})
            case JsonArguments():
                text = _json(arguments)
            case Keywords(brackets, assignment):
                members = (f"{k}{assignment}{_json(v)}" for k, v in arguments.items())
                text = brackets[0] + ", ".join(members) + brackets[1]
            case Tags() as tags:
                text = "".join(_tagged(tags, *member) for member in arguments.items())
        return name + _filled(self.middle) + text


def _filled(mark: str) -> str:
    return mark.replace(SLOT, "0")


def _tagged(tags: Tags, key: str, value: Any) -> str:
    if isinstance(value, str):
        return tags.before_key + key + tags.before_text + value + tags.after_value
    return tags.before_key + key + tags.before_json + _json(value) + tags.after_value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = ToolFormat(
    JsonCall(), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
# Some templates show tools but write no call. Their models use the one of these whose
# opening is in the prompt or in the vocabulary. The others are Granite's and LFM's.
UNWRITTEN_FORMATS = (
    HERMES,
    ToolFormat(JsonCall(), "<|tool_call|>[", ", ", "]"),
    ToolFormat(Keywords(), "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
)
