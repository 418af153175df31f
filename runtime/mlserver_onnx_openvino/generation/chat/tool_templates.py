"""Finds out, by trying it, whether and how a chat template takes tools."""

import itertools
import operator
from typing import Any

from ...core.errors import InvalidRequest
from .requests import Tool
from .template import ChatTemplate
from .tool_formats import FORMATS, ToolFormat, format_of

_LONGEST = 1 << 16
_SCHEMA = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
}
_TOOL = Tool("sample_tool", "SAMPLE_DESCRIPTION", _SCHEMA)
_CALL = {"name": _TOOL.name, "arguments": {"x": "y"}}
_ID = "sample123"
_RESULT = "SAMPLE_RESULT"
_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "a"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _TOOL.name},
]


def as_template_tool(tool: Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": {"type": "object", "properties": {}, **tool.parameters},
    }
    return {"type": "function", "function": function}


def find_tool_format(template: ChatTemplate) -> tuple[ToolFormat | str, str]:
    """Returns the template's format or why it has none, and its text for a call and a
    result.
    """
    tools = [as_template_tool(_TOOL)]
    try:
        question_only = template.fill(_CHAT[:1], _LONGEST, True, {}, tools)
        if str(_TOOL.description) not in question_only:
            return "its chat template has no place for them", ""
        conversation = template.fill(_CHAT, _LONGEST, True, {}, tools)
    except InvalidRequest as error:
        return error.as_text(), ""
    if _RESULT not in conversation:
        return "its chat template has no place for their results", ""
    matches = map(operator.eq, question_only, conversation)
    common_length = sum(itertools.takewhile(bool, matches))
    turns = conversation[common_length:]
    names = ", ".join(tool_format.name for tool_format in FORMATS)
    unknown = (
        f"its chat template writes calls in none of the formats that we read ({names})"
    )
    return format_of(turns, _TOOL.name) or unknown, turns
