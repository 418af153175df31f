"""What shape a request asks its answer to have: a schema, tool calls, or neither."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core.requests import ChatRequest
from .grammar import GrammarCompiler
from .grammar_rules import Rules
from .logits_processors import Constraint
from .output_parser import END_THINK, THINK, OutputParser, Thinking
from .tool_formats import ToolFormat

# A small model that must call a tool might otherwise never stop doing so.
_MOST_CALLS = 16


class AnswerShape(NamedTuple):
    constraint: Constraint | None = None
    # It makes a parser for each sequence.
    new_parser: Callable[[], OutputParser] | None = None
    # The parser needs these, even if they are special tokens.
    marks: tuple[str, ...] = ()


def text_shape(
    schema: Mapping[str, Any] | None, compiler: GrammarCompiler
) -> AnswerShape:
    if schema is None:
        return AnswerShape()
    rules = Rules(compiler.special_id)
    return AnswerShape(
        compiler.constraint(rules.grammar([rules.json(schema)], Thinking.NEVER))
    )


def chat_shape(
    chat: ChatRequest,
    schema: Mapping[str, Any] | None,
    form: ToolFormat | None,
    thinking: Thinking,
    compiler: GrammarCompiler,
) -> AnswerShape:
    """`form` is None if the chat offers no tools."""
    rules, alternatives = Rules(compiler.special_id), []
    tools = [tool for tool in chat.tools if chat.named_tool in (None, tool.name)]
    is_one = chat.named_tool or not (chat.parallel_calls and form and form.opening)
    most = 1 if is_one else _MOST_CALLS
    if form and (chat.must_call or schema is not None):
        alternatives.append(rules.calls(form, tools, most, after_text=False))
    elif form and any(tool.is_strict for tool in tools):
        alternatives.append(rules.calls(form, tools, most, after_text=True))
    if schema is not None and not chat.must_call:
        alternatives.append(rules.json(schema))
    constraint = None
    if alternatives:
        constraint = compiler.constraint(rules.grammar(alternatives, thinking))
    if form is None and thinking == Thinking.NEVER:
        return AnswerShape(constraint)
    names = {tool.name for tool in tools}
    marks = (THINK, END_THINK, *((form.opening, form.closing) if form else ()))
    new_parser = functools.partial(OutputParser, thinking, form, names, most)
    return AnswerShape(constraint, new_parser, marks)
