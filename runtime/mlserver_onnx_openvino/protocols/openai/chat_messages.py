"""The messages and tools of OpenAI's chats, and their conversion to a `ChatRequest`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import ConfigDict, Field, model_validator

from ...core.errors import InvalidRequest
from ...core.parameters import Parameters
from ...core.tensors import listed
from ...generation.chat.requests import ChatRequest, Tool

MAX_TOOLS = 128
# Some templates take time that grows with the square of this.
MAX_MESSAGES = 2048
ToolMode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# By a word in the type of a message's part, as in `input_image`.
_MEDIA = {
    "image": "pictures",
    "audio": "audio",
    "video": "video",
    "file": "files",
    "document": "files",
}


class Closed(Parameters):
    """An object that refuses unknown keys, which may be meant to change the answer."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_empty(cls, values: Any) -> Any:
        """Drops empty values, as a client sends our reply back with its unused fields
        empty.
        """
        if not isinstance(values, dict):
            return values
        known = cls.model_fields
        return {k: v for k, v in values.items() if v or (k in known and v is not None)}


class Function(Closed):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] = Field({})
    strict: bool = False

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class ChatTool(Closed):
    type: Literal["function"]
    function: Function


class _Name(Parameters):
    name: str


class NamedTool(Closed):
    type: Literal["function"]
    function: _Name


class _Arguments(Parameters):
    name: str
    arguments: str = ""


class Call(Parameters):
    id: str
    type: Literal["function"] = "function"
    function: _Arguments

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = orjson.loads(self.function.arguments or "{}")
        except orjson.JSONDecodeError:
            arguments = None
        if not isinstance(arguments, dict):
            raise InvalidRequest(
                f"tool call {self.id!r:.40}: expected a JSON object as its `arguments`"
            )
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class ContentPart(Parameters):
    """A part of a message. Other servers take more kinds than text."""

    @model_validator(mode="before")
    @classmethod
    def _is_supported(cls, values: Any) -> Any:
        refuse_media(values)
        return values


def refuse_media(part: Any) -> None:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    for word, noun in _MEDIA.items():
        if word in kind.split("_"):
            raise ValueError(f"this server does not support {noun} in a message")


class TextPart(ContentPart):
    type: Literal["text"]
    text: str


class Message(Closed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    # vLLM and OpenRouter have this name for it.
    reasoning: str | None = None
    tool_calls: list[Call] = Field([])
    tool_call_id: str | None = None
    # OpenAI's client adds its parsed copy of `content` to a reply.
    parsed: Any = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.content is None):
            raise ValueError("only the assistant has `tool_calls`, or no `content`")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("the role 'tool', and no other, has a `tool_call_id`")
        return self

    def for_template(self) -> dict[str, Any]:
        role = self.role.replace("developer", "system")
        parts = self.content or ""
        text = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
        # Templates ask whether a key is there, so an empty one is left out.
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.for_template() for call in self.tool_calls],
        }
        return {"role": role, "content": text} | {k: v for k, v in others.items() if v}


Messages = Annotated[
    list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


def with_effort(variables: dict[str, Any], effort: Effort | None) -> dict[str, Any]:
    """Adds the template variables for an effort of reasoning, as vLLM does."""
    if effort is None:
        return variables
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables


def chat_request(
    messages: Sequence[Message],
    functions: Sequence[Function],
    mode: ToolMode,
    named: str | None = None,
    **others: Any,
) -> ChatRequest:
    """Builds the request. `others` are further fields of `ChatRequest`."""
    names = [function.name for function in functions]
    if len(set(names)) < len(names):
        raise InvalidRequest("parameter 'tools': expected each name only once")
    if mode == "required" and not (named in names if named else names):
        raise InvalidRequest(
            f"parameter 'tool_choice': expected one of the tools, {listed(names)}"
        )
    return ChatRequest(
        [message.for_template() for message in messages],
        tools=[function.as_tool() for function in functions if mode != "none"],
        must_call=mode == "required",
        named_tool=named,
        **others,
    )
