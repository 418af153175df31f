"""The body of a request for a message, and its conversion to a `ChatRequest`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from ...core.errors import InvalidRequest
from ...core.parameters import Parameters
from ...generation.chat.requests import ChatRequest
from ..openai.base import Body
from ..openai.chat_messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Closed,
    Effort,
    Function,
    Message,
    TextPart,
    ToolMode,
    chat_request,
    refuse_media,
    with_effort,
)

_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}


class _Thinking(Parameters):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(Parameters):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Parameters):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[TextPart] = ""
    is_error: bool = False


def _checked(block: Any) -> Any:
    refuse_media(block)
    return block


_Block = Annotated[
    TextPart | _Thinking | _ToolUse | _ToolResult,
    Field(discriminator="type"),
    BeforeValidator(_checked),
]


class _Message(Parameters):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(max_length=MAX_MESSAGES)]


class _Tool(Closed):
    # Any other type is one of Anthropic's own tools.
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    # Prefixes are always cached, and arguments are always streamed.
    cache_control: Any = None
    eager_input_streaming: bool = False

    def as_function(self) -> Function:
        return Function(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> "_ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type 'tool', and no other, has a `name`")
        return self


class _ThinkingOptions(Parameters):
    """Its `budget_tokens` is only a target for Anthropic's own models."""

    type: Literal["enabled", "adaptive", "disabled"]


class _Format(Parameters):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Closed):
    effort: Effort | None = None
    format: _Format | None = None


class _Metadata(Parameters):
    user_id: str | None = None


class CountBody(Body):
    ignored = ("cache_control", "service_tier", "inference_geo")

    messages: Annotated[
        list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    system: str | list[TextPart] = ""
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field({})

    def as_chat(self) -> ChatRequest:
        messages: list[dict[str, Any]] = []
        if self.system:
            messages.append({"role": "system", "content": self.system})
        for message in self.messages:
            messages += _converted(message)
        if not 1 <= len(messages) <= MAX_MESSAGES:
            raise InvalidRequest(f"expected 1 to {MAX_MESSAGES} messages and results")
        variables = self.chat_template_kwargs
        if self.thinking:
            variables = {
                "enable_thinking": self.thinking.type != "disabled"
            } | variables
        choice = self.tool_choice
        return chat_request(
            list(map(Message.model_validate, messages)),
            [tool.as_function() for tool in self.tools],
            _TOOL_MODES[choice.type],
            choice.name,
            variables=with_effort(variables, self.output_config.effort),
            parallel_calls=not choice.disable_parallel_tool_use,
            streams_calls=self.is_stream,
        )


class MessagesBody(CountBody):
    # A message has one choice, and its own keys for the length and the format.
    withheld = (
        *("n", "num_return_sequences", "response_format", "user"),
        *("max_new_tokens", "max_completion_tokens"),
    )

    max_tokens: PositiveInt
    metadata: _Metadata = _Metadata()
    stream: bool = False


def _converted(message: _Message) -> Iterator[dict[str, Any]]:
    """Yields OpenAI's messages, in which each result is one of its own."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    texts = []
    reasoning = []
    calls = []
    has_results = False
    for block in message.content:
        is_answer = isinstance(block, _Thinking | _ToolUse)
        if is_answer and message.role != "assistant":
            raise InvalidRequest(f"only the assistant has a block {block.type!r}")
        match block:
            case TextPart():
                texts.append(block.text)
            case _Thinking():
                reasoning.append(block.thinking)
            case _ToolUse():
                arguments = orjson.dumps(block.input).decode()
                function = {"name": block.name, "arguments": arguments}
                calls.append({"id": block.id, "function": function})
            case _ToolResult():
                has_results = True
                yield _result(block)
    if texts or calls or not has_results:
        yield {
            "role": message.role,
            "content": "\n".join(texts),
            "reasoning_content": "\n".join(reasoning),
            "tool_calls": calls,
        }


def _result(block: _ToolResult) -> dict[str, Any]:
    parts = block.content
    text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
    # A chat template has no other place for the flag.
    if block.is_error:
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
