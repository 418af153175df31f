"""A chat and its tools, as every protocol passes them on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.messages import RequestBody


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    # The JSON schema of its arguments.
    parameters: dict[str, Any]
    # If this is set, even a call that the model chose to make must fit the schema.
    is_strict: bool = False


@dataclass(frozen=True)
class ChatRequest(RequestBody):
    operation = "chat"

    # The messages have the form that chat templates take.
    messages: list[dict[str, Any]]
    # Further variables for the chat template.
    variables: dict[str, Any] = field(default_factory=dict)
    top_logprobs: int | None = None
    # The model may call these tools. It has to if `must_call` is set, and `named_tool`
    # narrows the choice to one.
    tools: Sequence[Tool] = ()
    must_call: bool = False
    named_tool: str | None = None
    parallel_calls: bool = True
    # The caller wants each call's arguments in pieces, as they are written.
    streams_calls: bool = False

    @property
    def holds_calls(self) -> bool:
        """Whether calls must fit their schemas, even without a `response_format`."""
        return self.must_call or any(tool.is_strict for tool in self.tools)
