"""OpenAI's Responses API, without stored state: from its body to a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PositiveInt, Tag

from ...core.errors import InvalidRequest, RequestError
from ...core.messages import InferResult, RequestBody
from ...core.parameters import Parameters
from ...generation.outputs import GenerationOutput
from ..codec import RestBody
from ..interface import ModelInterface
from ..json_body import dumps
from .base import Body, OpenAiCodec, error_message
from .chat_messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Closed,
    ContentPart,
    Effort,
    Function,
    Message,
    ToolMode,
    chat_request,
    with_effort,
)
from .completions import TopCount
from .response_events import ResponseWriter

_LOGPROBS = "message.output_text.logprobs"

# A reply repeats these keys of its request.
_ECHOED_KEYS = {
    *("instructions", "tools", "tool_choice", "parallel_tool_calls"),
    *("text", "max_output_tokens"),
}


class _Part(ContentPart):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


def _joined(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(p.text for p in content)


class _Message(Parameters):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Call(Parameters):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _Result(Parameters):
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[_Part]


class _Reasoning(Parameters):
    type: Literal["reasoning"]
    content: list[_Part] | None = None


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")],
    Discriminator(
        lambda item: (isinstance(item, dict) and item.get("type")) or "message"
    ),
]


class _OfAFunction(Closed):
    type: Literal["function"]


class _Tool(Function, _OfAFunction):
    """With the bases in this order, the type is checked first, so an error names a
    hosted tool.
    """


class _Namespace(Closed):
    """A group of functions. The model knows each as `namespace.name`."""

    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: list[_Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


def _kind_of_tool(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "Namespace" if kind == "namespace" else "Function"


_AnyTool = Annotated[
    Annotated[_Tool, Tag("Function")] | Annotated[_Namespace, Tag("Namespace")],
    Discriminator(_kind_of_tool),
]


class _NamedTool(_OfAFunction):
    name: str


class _Text(Closed):
    format: dict[str, Any] = Field(default={"type": "text"})
    # Only OpenAI's own models were trained for this, so it changes nothing here.
    verbosity: Literal["low", "medium", "high"] | None = None


class _ReasoningOptions(Closed):
    effort: Effort | None = None
    # The reasoning is sent whole, so there is nothing to summarise.
    summary: str | None = None
    context: str | None = None


class ResponsesBody(Body):
    # A response has one choice, and its own keys for the length and the format.
    withheld = (
        *("n", "num_return_sequences", "response_format"),
        *("max_tokens", "max_new_tokens", "max_completion_tokens"),
    )
    ignored = (
        *("metadata", "store", "service_tier"),
        *("prompt_cache_retention", "stream_options", "client_metadata"),
    )

    input: (
        str
        | Annotated[
            list[_Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
        ]
    )
    instructions: str | None = None
    tools: list[_AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | _NamedTool = Field(
        "auto", description="'none', 'auto', 'required' or a function by its name"
    )
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    max_output_tokens: PositiveInt | None = None
    # Reasoning is sent as it is, so there is nothing to encrypt.
    include: list[
        Literal["message.output_text.logprobs", "reasoning.encrypted_content"]
    ] = Field([])
    top_logprobs: TopCount = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    reasoning: _ReasoningOptions = _ReasoningOptions()
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})


class ResponsesCodec(OpenAiCodec[ResponsesBody]):
    tasks = ("text_generation",)
    body_type = ResponsesBody
    summary = "The answer to a chat, as items. Nothing is stored"
    example = {"input": "Why is the sky blue?", "max_output_tokens": 60}
    _writer: ResponseWriter | None = None

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert isinstance(result.reply, GenerationOutput) and result.generation
        if self._writer is None:
            settings = self._body.model_dump(include=_ECHOED_KEYS)
            self._writer = ResponseWriter(
                self.id, model.name, settings, self._namespaces
            )
        (delta,) = result.reply.all_deltas()
        events = self._writer.add(delta, result.generation)
        if self.is_stream:
            return b"".join(events), None
        return dumps(self._writer.response), None

    def error_event(self, error: RequestError) -> bytes:
        assert self._writer
        message = error_message(error)
        # Clients look for the fields both at the top level and under `error`.
        return self._writer.event("error", **message["error"], **message)

    def _own_parameters(self) -> dict[str, Any]:
        text_format = self._body.text.format
        if text_format.get("type") == "json_schema":
            text_format = {"type": "json_schema", "json_schema": text_format}
        return {
            "max_tokens": self._body.max_output_tokens,
            "response_format": text_format,
        }

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        choice = self._body.tool_choice
        messages = list(map(Message.model_validate, _messages(body)))
        if not messages:
            raise InvalidRequest("parameter 'input': expected a message")
        has_logprobs = _LOGPROBS in body.include or body.top_logprobs
        chat = chat_request(
            messages,
            self._functions(),
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.name,
            variables=with_effort(body.chat_template_kwargs, body.reasoning.effort),
            top_logprobs=body.top_logprobs if has_logprobs else None,
            parallel_calls=body.parallel_tool_calls,
            streams_calls=body.stream,
        )
        return chat, len(messages)

    def _functions(self) -> list[Function]:
        functions: list[Function] = []
        self._namespaces: dict[str, str] = {}
        for tool in self._body.tools:
            if isinstance(tool, _Tool):
                functions.append(tool)
                continue
            for member in tool.tools:
                name = f"{tool.name}.{member.name}"
                functions.append(member.model_copy(update={"name": name}))
                self._namespaces[name] = tool.name
        if len(functions) > MAX_TOOLS:
            raise InvalidRequest(f"parameter 'tools': expected at most {MAX_TOOLS}")
        return functions


def _messages(body: ResponsesBody) -> Iterator[dict[str, Any]]:
    """Yields the chat's messages.

    One answer's reasoning, text and calls become one message.
    """
    if body.instructions:
        yield {"role": "system", "content": body.instructions}
    items = body.input
    if isinstance(items, str):
        items = [_Message(role="user", content=items)]
    answer = dict[str, Any]()
    for item in items:
        is_answer = isinstance(item, _Message) and item.role == "assistant"
        continues_answer = isinstance(item, _Call) or (
            is_answer and "content" not in answer
        )
        if answer and not continues_answer:
            yield answer | {"role": "assistant"}
            answer = {}
        if isinstance(item, _Call):
            name = f"{item.namespace}.{item.name}" if item.namespace else item.name
            function = {"name": name, "arguments": item.arguments}
            call = {"id": item.call_id, "function": function}
            answer.setdefault("tool_calls", []).append(call)
        elif isinstance(item, _Reasoning):
            answer["reasoning_content"] = _joined(item.content or "")
        elif isinstance(item, _Result):
            content = _joined(item.output)
            yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
        elif is_answer:
            answer["content"] = _joined(item.content)
        else:
            yield {"role": item.role, "content": _joined(item.content)}
    if answer:
        yield answer | {"role": "assistant"}
