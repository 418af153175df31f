"""The shape that an answer must have: a schema, tool calls, or neither."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .grammars.client import Grammar, GrammarCompiler
from .grammars.rules import Constraint, GrammarSpec
from .output_parser import END_THINK, THINK, CallRules, OutputParser, Thinking
from .requests import ChatRequest
from .tools.formats import ToolFormat


class AnswerShape(NamedTuple):
    grammar: Grammar | None = None
    # This makes a parser for each sequence.
    new_parser: Callable[[], OutputParser] | None = None
    # The parser must see the special tokens that occur in this text.
    marks: str = ""


def text_shape(schema: Constraint | None, compiler: GrammarCompiler) -> AnswerShape:
    if schema is None:
        return AnswerShape()
    return AnswerShape(compiler.compile(GrammarSpec(schema)))


def chat_shape(
    chat: ChatRequest,
    schema: Constraint | None,
    tool_format: ToolFormat | None,
    thinking: Thinking,
    compiler: GrammarCompiler,
) -> AnswerShape:
    """`tool_format` is None if the chat offers no tools."""
    tools = {
        tool.name: {"type": "object", **tool.parameters}
        for tool in chat.tools
        if chat.named_tool in (None, tool.name)
    }
    parallel_calls = chat.parallel_calls and not chat.named_tool
    grammar = None
    if schema is not None or chat.holds_calls:
        spec = GrammarSpec(
            schema=None if chat.must_call else schema,
            tools=tools,
            loose_tools=frozenset(t.name for t in chat.tools if not t.is_strict),
            tool_format=tool_format,
            parallel_calls=parallel_calls,
            allows_text=schema is None and not chat.must_call,
            thinking=thinking,
        )
        grammar = compiler.compile(spec)
    if tool_format is None and thinking == Thinking.NEVER:
        return AnswerShape(grammar)
    marks = THINK + END_THINK
    rules = None
    if tool_format:
        marks += tool_format.marks
        rules = CallRules(tool_format, tools, parallel_calls, chat.streams_calls)
    return AnswerShape(grammar, functools.partial(OutputParser, thinking, rules), marks)
