"""Finds out, by trying it, what a chat template does with tools."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from ...core.errors import InvalidRequest
from ..outputs import CompletionDelta
from .output_parser import CallRules, OutputParser, Thinking
from .requests import Tool
from .template import ChatTemplate
from .tools.adapter import ToolAdapter
from .tools.formats import HERMES, UNWRITTEN_FORMATS, ToolFormat, pieces, trigger_of
from .tools.learning import ARGUMENTS, IDS, NAMES, common_start, learn

_LONGEST = 1 << 16
_QUESTION = "SAMPLE_QUESTION"
_ANSWER = "SAMPLE_ANSWER"
_RESULT = "SAMPLE_RESULT"
_DESCRIPTION = "SAMPLE_DESCRIPTION"
_ASKING = [{"role": "user", "content": _QUESTION}]
_PROPERTIES = {
    "key_a": {"type": "string", "description": "a"},
    "key_b": {"type": "integer", "description": "b"},
    "key_c": {"type": "array", "description": "c", "items": {"type": "integer"}},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
# A template writes empty reasoning before calls, in tags such as <|END_THINKING|>.
_EMPTY_REASONING = re.compile(r"(\s*<[^<>]*think[^<>]*>)*\s*", re.IGNORECASE)


def as_template_tool(tool: Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": {"type": "object", "properties": {}, **tool.parameters},
    }
    return {"type": "function", "function": function}


_TOOLS = [as_template_tool(Tool(name, _DESCRIPTION, _SCHEMA)) for name in NAMES]


def find_adapter(
    template: ChatTemplate, added_tokens: Collection[str], end_tokens: Collection[str]
) -> tuple[ToolAdapter, str]:
    """Returns the template's adapter, and its text for a call and a result.

    Both collections have texts of the model's tokens. This raises `InvalidRequest` if
    the template fails on such a chat in any form.
    """
    prompt = _render(template, _ASKING)
    shows_tools = _DESCRIPTION in prompt
    system = [{"role": "system", "content": _ANSWER}, *_ASKING]
    has_system_role = _ANSWER in _render(template, system, None)
    known = [
        each
        for each in UNWRITTEN_FORMATS
        if (trigger := trigger_of(each.opening)) in prompt or trigger in added_tokens
    ]
    if own := _own_format(template, end_tokens):
        long_ids = ["call_" + 24 * "a"]
        adapter = ToolAdapter(
            own,
            describes_tools=not shows_tools,
            shortens_ids=_RESULT not in _render(template, _chat(long_ids)),
            has_system_role=has_system_role,
        )
    elif shows_tools and known and not _writes_calls(template):
        result = {"role": "tool", "content": _RESULT}
        answered = [*_ASKING, {"role": "assistant", "content": _ANSWER}, result]
        drops_results = _RESULT not in _render(template, answered)
        adapter = ToolAdapter(known[0], writes_calls=True, writes_results=drops_results)
    else:
        adapter = ToolAdapter(
            HERMES,
            describes_tools=True,
            writes_calls=True,
            writes_results=True,
            has_system_role=has_system_role,
        )
    messages, tools = adapter(_chat(IDS[:1]), _TOOLS)
    text = template.fill(messages, _LONGEST, True, {}, tools)
    for part, meaning in ((_DESCRIPTION, "their descriptions"), (_RESULT, "results")):
        if part not in text:
            raise InvalidRequest(f"its chat template leaves out {meaning}")
    return adapter, text


def _render(
    template: ChatTemplate,
    messages: Sequence[dict[str, Any]],
    tools: Sequence[Any] | None = _TOOLS,
) -> str:
    """Returns nothing if the template fails."""
    try:
        return template.fill(messages, _LONGEST, True, {}, tools)
    except InvalidRequest:
        return ""


def _chat(ids: Sequence[str]) -> list[dict[str, Any]]:
    """A question, an answer with a call for each id, and the results."""
    calls = []
    results = []
    for identifier, name in zip(ids, NAMES, strict=False):
        function = {"name": name, "arguments": ARGUMENTS}
        calls.append({"id": identifier, "type": "function", "function": function})
        result = {"content": _RESULT, "tool_call_id": identifier, "name": name}
        results.append({"role": "tool", **result})
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    return [*_ASKING, answer, *results]


def _writes_calls(template: ChatTemplate) -> bool:
    return "key_a" in _after_question(template, _chat(IDS[:1]))


def _after_question(template: ChatTemplate, messages: Sequence[dict[str, Any]]) -> str:
    return _render(template, messages).partition(_QUESTION)[2]


def _own_format(
    template: ChatTemplate, end_tokens: Collection[str]
) -> ToolFormat | None:
    """Returns the format in which the template writes calls, if we can read that."""
    start = _after_question(template, _ASKING)

    def answer_in(messages: Sequence[dict[str, Any]], end: str) -> str:
        text, found, _ = _after_question(template, messages).partition(end)
        text = text.removeprefix(common_start(text, start))
        # A template may put further instructions before the start of a new answer.
        text = text.removeprefix("".join(pieces(start)[-1:]))
        reasoning = _EMPTY_REASONING.match(text)
        return text[reasoning.end() :] if found and reasoning else ""

    following = {"role": "user", "content": _RESULT}
    plain = [*_ASKING, {"role": "assistant", "content": _ANSWER}, following]
    before_text, _, after_text = answer_in(plain, _RESULT).partition(_ANSWER)
    turn_ends = [*end_tokens, trigger_of(after_text)]
    one = answer_in(_chat(IDS[:1]), _RESULT)
    two = answer_in(_chat(IDS), _RESULT)
    tool_format = learn(one, two, list(filter(None, turn_ends)))
    if tool_format is None:
        return None
    # A call must be told from a plain answer by its start.
    if (trigger := trigger_of(tool_format.opening)) and trigger in before_text:
        return None
    samples = [(one, 1)] if tool_format.separator is None else [(one, 1), (two, 2)]
    is_readable = all(_reads_back(tool_format, *sample) for sample in samples)
    return tool_format if is_readable else None


def _reads_back(tool_format: ToolFormat, text: str, count: int) -> bool:
    rules = CallRules(tool_format, dict.fromkeys(NAMES, _SCHEMA))
    answer = CompletionDelta()
    OutputParser(Thinking.NEVER, rules).feed(text, True, answer)
    calls = [(call.name, json.loads(call.arguments)) for call in answer.calls]
    return calls == [(name, ARGUMENTS) for name in NAMES[:count]]
