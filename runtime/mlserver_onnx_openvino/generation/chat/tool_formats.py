"""The formats in which models write tool calls. A chat template shows which it uses."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with the tool's name and its arguments."""

    name: str
    # These markers surround a call. Without an opening, a call must be the whole
    # answer.
    opening: str
    closing: str
    # The model was trained to write this between each marker and the JSON.
    padding: str
    arguments_key: str
    # All calls are in one JSON list.
    is_list: bool = False

    def read(
        self, text: str, tools: Collection[str]
    ) -> tuple[list[tuple[str, str]], str] | None:
        """Parses the text after an opening marker.

        Returns each call's name and arguments, and the rest of the text. Returns None
        if the text is not, or not yet, a call of these tools.
        """
        text = text.lstrip()
        try:
            value, end = _DECODER.raw_decode(text)
            entries = value if self.is_list and isinstance(value, list) else [value]
            calls = [self._call(each, tools) for each in entries]
        except (ValueError, RecursionError):
            return None
        return (calls, text[end:]) if calls else None

    def _call(self, entry: Any, tools: Collection[str]) -> tuple[str, str]:
        match entry:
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
    """Finds the format of `turn`, which a template wrote for an answer that calls
    `tool`.
    """
    for tool_format in FORMATS:
        if tool_format.opening:
            parts = turn.split(tool_format.opening)[1:]
        else:
            parts = [turn] if f'"{tool_format.arguments_key}"' in turn else []
        if any(tool_format.read(part, [tool]) for part in parts):
            return tool_format
    return None
