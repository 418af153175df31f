"""Writes the grammar of an answer, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.errors import InvalidRequest
from ..core.requests import Tool
from .output_parser import END_THINK, THINK, Thinking
from .tool_formats import ToolFormat

_MOST_SCHEMA_CHARACTERS = 1 << 18
# With free white space, a small model may write nothing else. These also replace any
# options in the schema itself, one of which would have keywords ignored.
_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "TEXT: /(.|\\n)*/"


class Rules:
    """`special_id` gives the token of a mark that is no ordinary text to llguidance."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id, self._rules = special_id, [_ANY_TEXT]

    def grammar(self, alternatives: Sequence[str], thinking: Thinking) -> str:
        answer = f"({' | '.join(alternatives)})"
        if thinking != Thinking.NEVER:
            rest = f"{self._text_up_to(END_THINK)} /\\n{{0,2}}/"
            is_optional = thinking == Thinking.MAY_START
            answer = (
                f"({self._mark(THINK)} {rest})? {answer}"
                if is_optional
                else f"{rest} {answer}"
            )
        text = "\n".join([f"start: {answer}", *self._rules])
        if len(text) > _MOST_SCHEMA_CHARACTERS:
            raise InvalidRequest(
                f"the schemas have over {_MOST_SCHEMA_CHARACTERS} characters together"
            )
        return text

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON})}")

    def calls(
        self, form: ToolFormat, tools: Sequence[Tool], most: int, after_text: bool
    ) -> str:
        """With `after_text`, the answer is free unless it starts a call."""
        start, key = '{"name": ', f', "{form.arguments_key}": '
        # Each schema is a grammar of its own, so that its references keep their root.
        named = self._rule(
            " | ".join(
                f"{_quoted(json.dumps(tool.name) + key)} "
                f'{self.json({"type": "object", **tool.parameters})} "}}"'
                for tool in tools
            )
        )
        if not form.opening:
            head = self._rule(f"/\\s*/ {_quoted(start)}", "[lazy]")
            return (
                f"{head} {named} | TEXT" if after_text else f"{_quoted(start)} {named}"
            )
        opening, more = self._mark(form.opening), f"{{0,{most - 1}}}"
        first = self._text_up_to(form.opening) if after_text else opening
        if form.is_list:
            others = f"({_quoted(', ' + start)} {named}){more}" * (most > 1)
            calls = f'{first} " "? {_quoted("[" + start)} {named} {others} "]"'
        else:
            padding, closing = _quoted(form.padding), self._mark(form.closing)
            call = f"{_quoted(form.padding + start)} {named} {padding} {closing}"
            calls = f"{first} {call} " + f"({padding} {opening} {call}){more}" * (
                most > 1
            )
        return f"{calls} | TEXT" if after_text else calls

    def _mark(self, text: str) -> str:
        token = self._special_id(text)
        return _quoted(text) if token is None else f"<[{token}]>"

    def _text_up_to(self, mark: str) -> str:
        if self._special_id(mark) is None:
            return self._rule(f"TEXT {_quoted(mark)}", "[lazy]")
        return f"TEXT {self._mark(mark)}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
