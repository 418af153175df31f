"""OpenAI's completions and chat completions: JSON to prompts, and text to JSON."""

import abc
import itertools
import time
from collections import defaultdict
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, Field

from ...core.errors import InvalidRequest
from ...core.messages import InferResult, RequestBody
from ...core.parameters import Parameters
from ...generation.outputs import (
    CompletionDelta,
    GenerationOutput,
    TokenLogprob,
    ToolCall,
)
from ...generation.text.requests import CompletionRequest
from ..codec import RestBody, server_sent_event
from ..interface import ModelInterface
from ..json_body import dumps
from .base import Body, OpenAiCodec, TextsOrIds
from .chat_messages import (
    MAX_TOOLS,
    ChatTool,
    Effort,
    Messages,
    NamedTool,
    ToolMode,
    chat_request,
    with_effort,
)
from .text_offsets import TextOffsets

TopCount = Annotated[int, Field(ge=0, le=20)]
# JSON has no infinity. OpenAI gives this value to a token that is impossible.
_MIN_LOGPROB = -9999.0
# OpenAI's default for a completion's `max_tokens`.
_COMPLETION_TOKENS = 16
CHAT_EXAMPLE = [{"role": "user", "content": "Why is the sky blue?"}]


class _StreamOptions(Parameters):
    include_usage: bool | None = None


class _GenerationBody(Body):
    ignored = (
        "metadata",
        "store",
        "service_tier",
        "prompt_cache_retention",
        "verbosity",
    )

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class CompletionsBody(_GenerationBody):
    prompt: TextsOrIds
    echo: bool = False
    logprobs: Annotated[
        TopCount | None, BeforeValidator(lambda n: None if n is False else n)
    ] = None


class ChatBody(_GenerationBody):
    messages: Messages
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | NamedTool = Field(
        "auto", description="'none', 'auto', 'required' or a function by its name"
    )
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})


_Body = TypeVar("_Body", bound=_GenerationBody)


class _GenerationCodec(OpenAiCodec[_Body]):
    tasks = ("text_generation",)
    # The value of `object` in a whole reply, and in a chunk of a stream.
    _OBJECTS: ClassVar[tuple[str, str]]

    def open(self, data: bytes) -> str:
        name = super().open(data)
        self._created = int(time.time())
        # The key of both is the index of a choice.
        self._offsets = defaultdict[int, TextOffsets](TextOffsets)
        self._begun = set[int]()
        # Each is the index of a choice, and the number of one of its calls.
        self._begun_calls = set[tuple[int, int]]()
        return name

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert isinstance(result.reply, GenerationOutput) and result.generation
        self._model = model.name
        self._stats = result.generation
        choices = [
            {"index": index, "finish_reason": delta.finish_reason}
            | self._choice(index, delta)
            for index, delta in sorted(result.reply.deltas.items())
            if delta.is_visible
        ]
        if self.is_stream:
            return server_sent_event(self._reply(choices, has_usage=False)), None
        return self._reply(choices, has_usage=True), None

    def closing_events(self) -> bytes:
        done = server_sent_event(b"[DONE]")
        if self._body.stream_options.include_usage:
            return server_sent_event(self._reply([], has_usage=True)) + done
        return done

    def _reply(self, choices: list[dict[str, Any]], has_usage: bool) -> bytes:
        prompt = self._stats.prompt_tokens
        completion = self._stats.completion_tokens
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._stats.cached_tokens},
        }
        reply_object, chunk_object = self._OBJECTS
        return dumps(
            {
                "id": self.id,
                "object": chunk_object if self.is_stream else reply_object,
                "created": self._created,
                "model": self._model,
                "choices": choices,
                "usage": usage if has_usage else None,
            }
        )

    @abc.abstractmethod
    def _choice(self, index: int, delta: CompletionDelta) -> dict[str, Any]:
        """The members of a choice that hold its content."""


class CompletionsCodec(_GenerationCodec[CompletionsBody]):
    body_type = CompletionsBody
    summary = "The continuation of a text"
    example = {"prompt": "Once upon a time", "max_tokens": 30}
    _OBJECTS = ("text_completion", "text_completion")

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        request = CompletionRequest(
            body.prompt, body.logprobs, body.echo, _COMPLETION_TOKENS
        )
        return request, len(body.prompt)

    def _choice(self, index: int, delta: CompletionDelta) -> dict[str, Any]:
        if self._body.logprobs is None:
            return {"text": delta.text, "logprobs": None}
        entries = delta.logprobs
        offsets = self._offsets[index].add(delta.text, entries)
        values = [None if e.logprob is None else _finite(e.logprob) for e in entries]
        logprobs = {
            "tokens": [_shown(entry.token) for entry in entries],
            "token_logprobs": values,
            "top_logprobs": list(map(_alternatives, entries)),
            "text_offset": offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}


class ChatCodec(_GenerationCodec[ChatBody]):
    body_type = ChatBody
    summary = "The answer to a chat, with any tool calls"
    example = {"messages": CHAT_EXAMPLE, "max_tokens": 60}
    _OBJECTS = ("chat.completion", "chat.completion.chunk")

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        choice = self._body.tool_choice
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("parameter 'top_logprobs' needs \"logprobs\": true")
        chat = chat_request(
            body.messages,
            [tool.function for tool in body.tools],
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            variables=with_effort(body.chat_template_kwargs, body.reasoning_effort),
            top_logprobs=body.top_logprobs if body.logprobs else None,
            parallel_calls=body.parallel_tool_calls,
            streams_calls=body.stream,
        )
        return chat, len(body.messages)

    def _choice(self, index: int, delta: CompletionDelta) -> dict[str, Any]:
        message: dict[str, Any] = {"content": delta.text}
        if index not in self._begun:
            self._begun.add(index)
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [self._call(index, call) for call in delta.calls]
        entries = [logprob_entry(entry) for entry in delta.logprobs]
        return {
            "delta" if self.is_stream else "message": message,
            "logprobs": {"content": entries} if self._body.logprobs else None,
        }

    def _call(self, index: int, call: ToolCall) -> dict[str, Any]:
        """Only the first piece of a call has its id and name."""
        function = {"arguments": call.arguments}
        entry: dict[str, Any] = {"function": function}
        if self.is_stream:
            entry["index"] = call.number
        if (index, call.number) not in self._begun_calls:
            self._begun_calls.add((index, call.number))
            entry |= {"id": call.id, "type": "function"}
            function["name"] = call.name
        return entry


def logprob_entry(entry: TokenLogprob) -> dict[str, Any]:
    def described(token: bytes, value: float) -> dict[str, Any]:
        return {"token": _shown(token), "logprob": _finite(value), "bytes": list(token)}

    top = list(itertools.starmap(described, entry.top))
    return described(entry.token, entry.logprob or 0) | {"top_logprobs": top}


def _alternatives(entry: TokenLogprob) -> dict[str, float] | None:
    """Returns the most likely tokens.

    As on OpenAI's server, the chosen one is among them.
    """
    if entry.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for token, value in [*entry.top, (entry.token, entry.logprob)]:
        alternatives.setdefault(_shown(token), _finite(value))
    return alternatives


def _shown(token: bytes) -> str:
    """Escapes any part of a character, so that different tokens stay different."""
    return token.decode(errors="backslashreplace")


def _finite(value: float) -> float:
    return max(value, _MIN_LOGPROB)
