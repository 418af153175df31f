"""The shape that an answer must have: a schema, tool calls, or neither."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .grammars.client import Grammar, GrammarCompiler
from .grammars.rules import GrammarSpec, Schema
from .output_parser import END_THINK, THINK, OutputParser, Thinking
from .requests import ChatRequest
from .tool_formats import ToolFormat


class AnswerShape(NamedTuple):
    grammar: Grammar | None = None
    # This makes a parser for each sequence.
    new_parser: Callable[[], OutputParser] | None = None
    # The parser must see these strings, even if they are special tokens.
    marks: tuple[str, ...] = ()


def text_shape(schema: Schema | None, compiler: GrammarCompiler) -> AnswerShape:
    if schema is None:
        return AnswerShape()
    return AnswerShape(compiler.compile(GrammarSpec(schema)))


def chat_shape(
    chat: ChatRequest,
    schema: Schema | None,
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
    parallel_calls = bool(
        chat.parallel_calls
        and not chat.named_tool
        and tool_format
        and tool_format.opening
    )
    grammar = None
    if schema is not None or chat.holds_calls:
        spec = GrammarSpec(
            schema=None if chat.must_call else schema,
            tools=tools,
            tool_format=tool_format,
            parallel_calls=parallel_calls,
            allows_text=schema is None and not chat.must_call,
            thinking=thinking,
        )
        grammar = compiler.compile(spec)
    if tool_format is None and thinking == Thinking.NEVER:
        return AnswerShape(grammar)
    marks = (
        THINK,
        END_THINK,
        *((tool_format.opening, tool_format.closing) if tool_format else ()),
    )
    new_parser = functools.partial(
        OutputParser, thinking, tool_format, set(tools), parallel_calls
    )
    return AnswerShape(grammar, new_parser, marks)
