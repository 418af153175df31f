"""The ways in which models write tool calls. A chat template shows which is its own."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with the tool's name and its arguments."""

    name: str
    # The marks around a call. Without an opening, a call must be the whole answer.
    opening: str
    closing: str
    # What the model was trained to write between each mark and the JSON.
    padding: str
    arguments_key: str
    # All calls are in one JSON list.
    is_list: bool = False

    def read(
        self, text: str, tools: Collection[str]
    ) -> tuple[list[tuple[str, str]], str] | None:
        """From what follows an opening: names with their arguments, and the rest.

        None if it is not, or not yet, a call of these tools.
        """
        text = text.lstrip()
        try:
            value, end = _DECODER.raw_decode(text)
            given = value if self.is_list and isinstance(value, list) else [value]
            calls = [self._call(each, tools) for each in given]
        except (ValueError, RecursionError):
            return None
        return (calls, text[end:]) if calls else None

    def _call(self, given: Any, tools: Collection[str]) -> tuple[str, str]:
        match given:
            case {"name": str(name), **rest} if name in tools:
                arguments = rest.get("arguments", rest.get("parameters"))
                if isinstance(arguments, dict):
                    return name, json.dumps(arguments, allow_nan=False)
        raise ValueError("not a call")


FORMATS = (
    ToolFormat("Hermes and Qwen", "<tool_call>", "</tool_call>", "\n", "arguments"),
    ToolFormat("Mistral", "[TOOL_CALLS]", "", "", "arguments", is_list=True),
    ToolFormat("Llama 3", "", "", "", "parameters"),
)


def format_of(turn: str, tool: str) -> ToolFormat | None:
    """`turn` is what a chat template wrote for an answer that calls `tool`."""
    for form in FORMATS:
        if form.opening:
            parts = turn.split(form.opening)[1:]
        else:
            parts = [turn] if f'"{form.arguments_key}"' in turn else []
        if any(form.read(part, [tool]) for part in parts):
            return form
    return None
