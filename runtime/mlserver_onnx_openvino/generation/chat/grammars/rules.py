"""Writes the grammar of an answer, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..output_parser import END_THINK, THINK, Thinking
from ..tool_formats import ToolFormat

Schema = dict[str, Any]
# If white space is free, a small model may write nothing else. These options also
# replace any in the schema itself, which could tell llguidance to ignore keywords.
_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "TEXT: /(.|\\n)*/"


@dataclass(frozen=True)
class GrammarSpec:
    """What an answer may be: a JSON text, tool calls, or either."""

    schema: Schema | None = None
    # The schema of each tool's arguments, by the tool's name.
    tools: dict[str, Schema] = field(default_factory=dict)
    tool_format: ToolFormat | None = None
    parallel_calls: bool = False
    # The answer is free text unless it starts a call.
    allows_text: bool = False
    thinking: Thinking = Thinking.NEVER


def write_grammar(spec: GrammarSpec, special_ids: Mapping[str, int]) -> str:
    """`special_ids` has the tokens that llguidance does not treat as ordinary text."""
    return _Writer(special_ids).grammar(spec)


class _Writer:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._rules = [_ANY_TEXT]

    def grammar(self, spec: GrammarSpec) -> str:
        alternatives = []
        if spec.tool_format:
            alternatives.append(self._calls(spec, spec.tool_format))
        if spec.schema is not None:
            alternatives.append(self._json(spec.schema))
        if spec.allows_text:
            alternatives.append("TEXT")
        answer = f"({' | '.join(alternatives)})"
        if spec.thinking != Thinking.NEVER:
            reasoning = f"{self._text_up_to(END_THINK)} /\\n{{0,2}}/"
            if spec.thinking == Thinking.MAY_START:
                reasoning = f"({self._mark(THINK)} {reasoning})?"
            answer = f"{reasoning} {answer}"
        return "\n".join([f"start: {answer}", *self._rules])

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON})}")

    def _calls(self, spec: GrammarSpec, tool_format: ToolFormat) -> str:
        start = '{"name": '
        key = f', "{tool_format.arguments_key}": '
        # Each schema is a grammar of its own, so that its references keep their root.
        choices = [
            f'{_quoted(json.dumps(name) + key)} {self._json(schema)} "}}"'
            for name, schema in spec.tools.items()
        ]
        name_and_arguments = self._rule(" | ".join(choices))
        if not tool_format.opening:
            head = _quoted(start)
            if spec.allows_text:
                head = self._rule(f"/\\s*/ {head}", "[lazy]")
            return f"{head} {name_and_arguments}"
        opening = self._mark(tool_format.opening)
        first = self._text_up_to(tool_format.opening) if spec.allows_text else opening
        if tool_format.is_list:
            calls = f"{_quoted('[' + start)} {name_and_arguments}"
            if spec.parallel_calls:
                calls += f" ({_quoted(', ' + start)} {name_and_arguments})*"
            return f'{first} " "? {calls} "]"'
        padding = _quoted(tool_format.padding)
        closing = self._mark(tool_format.closing)
        call_start = _quoted(tool_format.padding + start)
        call = f"{call_start} {name_and_arguments} {padding} {closing}"
        if spec.parallel_calls:
            return f"{first} {call} ({padding} {opening} {call})*"
        return f"{first} {call}"

    def _mark(self, text: str) -> str:
        if text in self._special_ids:
            return f"<[{self._special_ids[text]}]>"
        return _quoted(text)

    def _text_up_to(self, mark: str) -> str:
        if mark in self._special_ids:
            return f"TEXT {self._mark(mark)}"
        return self._rule(f"TEXT {_quoted(mark)}", "[lazy]")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
