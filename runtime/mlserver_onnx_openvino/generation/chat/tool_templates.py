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
    """Its format or why it has none, and what it wrote for a call and its result."""
    tools = [as_template_tool(_TOOL)]
    try:
        asking = template.fill(_CHAT[:1], _LONGEST, True, {}, tools)
        if str(_TOOL.description) not in asking:
            return "its chat template has no place for them", ""
        whole = template.fill(_CHAT, _LONGEST, True, {}, tools)
    except InvalidRequest as error:
        return error.as_text(), ""
    if _RESULT not in whole:
        return "its chat template has no place for their results", ""
    turns = whole[sum(itertools.takewhile(bool, map(operator.eq, asking, whole))) :]
    names = ", ".join(form.name for form in FORMATS)
    unknown = (
        f"its chat template writes calls in none of the formats that we read ({names})"
    )
    return format_of(turns, _TOOL.name) or unknown, turns
