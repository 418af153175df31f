"""Writes the grammar of an answer, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..output_parser import END_THINK, THINK, Thinking
from ..tools.formats import (
    SLOT,
    JsonArguments,
    JsonCall,
    Keywords,
    Tags,
    ToolFormat,
    trigger_of,
)
from ..tools.properties import is_free_text, property_of, text_choices

Schema = dict[str, Any]
# The name by which our grammar refers to a caller's own.
CALLERS_GRAMMAR = "callers"
# If white space is free, a small model may write nothing else. These options also
# replace any in the schema itself, which could tell llguidance to ignore keywords.
_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TERMINALS = ("TEXT: /(.|\\n)*/", "WORD: /[A-Za-z0-9_]{1,64}/")


class TextGrammar(NamedTuple):
    """A caller's rule for a text that is not JSON."""

    # A `choice` is a JSON list of texts, and a `grammar` is in GBNF or Lark.
    kind: Literal["regex", "choice", "grammar"]
    source: str


Constraint = Schema | TextGrammar


@dataclass(frozen=True)
class GrammarSpec:
    """What an answer may be: a text of some form, tool calls, or either."""

    schema: Constraint | None = None
    # The schema of each tool's arguments, by the tool's name.
    tools: dict[str, Schema] = field(default_factory=dict)
    # These tools are held to their schemas only as far as that is possible.
    loose_tools: frozenset[str] = frozenset()
    tool_format: ToolFormat | None = None
    parallel_calls: bool = False
    # The answer is free text unless it starts a call.
    allows_text: bool = False
    thinking: Thinking = Thinking.NEVER


def write_grammar(spec: GrammarSpec, special_ids: Mapping[str, int]) -> str:
    """`special_ids` has the tokens that llguidance does not treat as ordinary text."""
    return _Writer(spec, special_ids).grammar()


class _Writer:
    def __init__(self, spec: GrammarSpec, special_ids: Mapping[str, int]) -> None:
        self._spec = spec
        marks = THINK + END_THINK + (spec.tool_format.marks if spec.tool_format else "")
        self._special_ids = {t: n for t, n in special_ids.items() if t in marks}
        specials = sorted(self._special_ids, key=len, reverse=True)
        self._symbol = re.compile("|".join([*map(re.escape, specials), "."]), re.DOTALL)
        self._rules = list(_TERMINALS)

    def grammar(self) -> str:
        spec = self._spec
        alternatives = []
        if spec.tool_format:
            alternatives.append(self._calls(spec.tool_format))
        if isinstance(spec.schema, TextGrammar):
            alternatives.append(self._rule(f"@{CALLERS_GRAMMAR}"))
        elif spec.schema is not None:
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

    def _calls(self, tool_format: ToolFormat) -> str:
        spec = self._spec
        syntax = tool_format.syntax
        head = f'{{"{syntax.name_key}": ' if isinstance(syntax, JsonCall) else ""
        # Each schema is a grammar of its own, so that its references keep their root.
        call = self._rule(
            " | ".join(self._call(tool_format, *tool) for tool in spec.tools.items())
        )
        opening = tool_format.opening + head
        if not spec.allows_text:
            calls = f"{self._mark(opening)} {call}"
        elif tool_format.opening:
            calls = f"{self._text_up_to(opening)} {call}"
        else:
            start = self._rule(f"/\\s*/ {_quoted(head)}", "[lazy]") if head else ""
            calls = f"{start} {call}"
        if spec.parallel_calls and tool_format.separator is not None:
            calls += f" ({self._mark(tool_format.separator + head)} {call})*"
        return f"{calls} {self._mark(tool_format.closing)}"

    def _call(self, tool_format: ToolFormat, name: str, schema: Schema) -> str:
        match tool_format.syntax:
            case JsonCall(_, arguments_key):
                start = _quoted(f'{_quoted(name)}, "{arguments_key}": ')
                return f'{start} {self._json(schema)} "}}"'
            case JsonArguments():
                arguments = self._json(schema)
            case Keywords() as keywords:
                arguments = self._keywords(keywords, schema)
            case Tags() as tags:
                arguments = self._tags(tags, schema)
        return f"{_quoted(name)} {self._mark(tool_format.middle)} {arguments}"

    def _keywords(self, syntax: Keywords, root: Schema) -> str:
        members = {}
        for key in root.get("properties", ()):
            schema = property_of(root, key)
            if syntax.quote and is_free_text(schema):
                value = f"{self._mark(syntax.quote)} {self._text_up_to(syntax.quote)}"
            else:
                value = self._property(schema, root)
            members[key] = f"{_quoted(key)} {self._mark(syntax.assignment)} {value}"
        opening, closing = map(_quoted, syntax.brackets)
        return f"{opening} {self._members(members, root, ', ')} {closing}"

    def _tags(self, tags: Tags, root: Schema) -> str:
        members = {}
        before_text = self._mark(tags.before_text)
        after_value = self._mark(tags.after_value)
        for key in root.get("properties", ()):
            schema = property_of(root, key)
            if is_free_text(schema):
                value = f"{before_text} {self._text_up_to(tags.after_value.lstrip())}"
            elif choices := text_choices(schema):
                texts = " | ".join(map(_quoted, choices))
                value = f"{before_text} ({texts}) {after_value}"
            else:
                before_json = self._mark(tags.before_json)
                value = f"{before_json} {self._property(schema, root)} {after_value}"
            members[key] = f"{self._mark(tags.before_key)} {_quoted(key)} {value}"
        return self._members(members, root, "")

    def _property(self, schema: Schema, root: Schema) -> str:
        definitions = {k: root[k] for k in ("$defs", "definitions") if k in root}
        return self._json(schema | definitions)

    def _members(self, members: dict[str, str], root: Schema, separator: str) -> str:
        """The members in their order. Each is optional unless it is required."""
        # The members from here on: as the first of all, and after an earlier one.
        first = '""'
        later = '""'
        required = root.get("required")
        for key, text in reversed(members.items()):
            member = f"{self._rule(text)} {later}"
            separated = f"{self._mark(separator)} {member}"
            if isinstance(required, list) and key in required:
                first = self._rule(member)
                later = self._rule(separated)
            else:
                first = self._rule(f"{member} | {first}")
                later = self._rule(f"{separated} | {later}")
        return first

    def _mark(self, text: str) -> str:
        """Each character is a lexeme, as the lexer cannot back out of a longer one."""
        symbols = []
        for symbol in self._symbol.findall(text):
            if symbol in self._special_ids:
                symbols.append(f"<[{self._special_ids[symbol]}]>")
            else:
                symbols.append("WORD" if symbol == SLOT else _quoted(symbol))
        return " ".join(symbols)

    def _text_up_to(self, mark: str) -> str:
        """Any text, and then the mark."""
        trigger = trigger_of(mark)
        if self._symbol.findall(mark)[0] in self._special_ids:
            return f"TEXT {self._mark(mark)}"
        for special in self._special_ids:
            trigger = trigger.partition(special)[0]
        text = self._rule(f"TEXT {_quoted(trigger)}", "[lazy]")
        return f"{text} {self._mark(mark.removeprefix(trigger))}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
