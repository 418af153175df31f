"""OpenAI's completions and chat completions: JSON to prompts, and text to JSON."""

import abc
import itertools
import time
from collections import defaultdict
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, Field

from ..core.details import Details, TokenLogprob
from ..core.errors import InvalidRequest
from ..core.messages import InferResult
from ..core.parameters import Parameters
from ..core.requests import CompletionRequest, RequestBody
from ..generation.parameters import REFUSED
from .chat_messages import (
    MOST_TOOLS,
    ChatTool,
    Messages,
    NamedTool,
    ToolMode,
    chat_request,
)
from .codec import ModelInterface
from .openai import Body, OpenAiCodec, TextsOrIds
from .rest_codec import RestBody
from .text_offsets import TextOffsets
from .v2_rest import dumps

TopCount = Annotated[int, Field(ge=0, le=20)]
# JSON has no infinity. This is OpenAI's value for a token that cannot come.
_LEAST_LOGPROB = -9999.0


class _StreamOptions(Parameters):
    include_usage: bool | None = None


class _GenerationBody(Body):
    # The task refuses those that it lacks, unless they are off.
    passed_on = (
        *("max_tokens", "max_completion_tokens", "min_tokens", "stop", "seed", "n"),
        *("temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
        *("presence_penalty", "frequency_penalty", "logit_bias", "bad_words"),
        *("stop_token_ids", "ignore_eos", "response_format"),
        *("num_beams", "beam_width", "num_return_sequences"),
        *("length_penalty", "early_stopping", "cache_salt", "prompt_cache_key"),
        *("user", "safety_identifier"),
        *REFUSED,
    )
    ignored = ("metadata", "store", "service_tier", "prompt_cache_retention")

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
    tools: list[ChatTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolMode | NamedTool = Field(
        "auto", description="'none', 'auto', 'required' or a function by its name"
    )
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = Field({})


_Body = TypeVar("_Body", bound=_GenerationBody)


class _GenerationCodec(OpenAiCodec[_Body]):
    tasks = ("text_generation",)
    # The value of `object` in a whole reply, and in a chunk of a stream.
    _OBJECTS: ClassVar[tuple[str, str]]

    def open(self, data: bytes) -> str:
        name = super().open(data)
        self.is_stream = self._body.stream
        self._created = int(time.time())
        # Both are by the index of a choice.
        self._offsets = defaultdict[int, TextOffsets](TextOffsets)
        self._begun = set[int]()
        return name

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        progress = result.progress
        choices = []
        assert progress
        self._model = model.name
        self._progress = progress
        for index, text in enumerate(result.outputs["text_output"]):
            reason = progress.finish_reasons[index]
            details = progress.details.get(index)
            if text or reason or details:
                own = self._choice(index, text.decode(), details or _NO_DETAILS)
                choices.append({"index": index, "finish_reason": reason, **own})
        return self._reply(choices, has_usage=not self.is_stream), None

    def closing_events(self) -> list[bytes]:
        has_usage = self._body.stream_options.include_usage
        return [self._reply([], True), b"[DONE]"] if has_usage else [b"[DONE]"]

    def _reply(self, choices: list[dict[str, Any]], has_usage: bool) -> bytes:
        prompt = self._progress.prompt_tokens
        made = self._progress.completion_tokens
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": self._progress.cached_tokens},
        }
        whole, chunk = self._OBJECTS
        return dumps(
            {
                "id": self.id,
                "object": chunk if self.is_stream else whole,
                "created": self._created,
                "model": self._model,
                "choices": choices,
                "usage": usage if has_usage else None,
            }
        )

    @abc.abstractmethod
    def _choice(self, index: int, text: str, details: Details) -> dict[str, Any]:
        """The members of a choice that hold its content."""


_NO_DETAILS = Details()


class CompletionsCodec(_GenerationCodec[CompletionsBody]):
    body_type = CompletionsBody
    _OBJECTS = ("text_completion", "text_completion")

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        return CompletionRequest(body.prompt, body.logprobs, body.echo), len(
            body.prompt
        )

    def _choice(self, index: int, text: str, details: Details) -> dict[str, Any]:
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        entries = details.logprobs
        offsets = self._offsets[index].add(text, entries)
        values = [None if e.logprob is None else _finite(e.logprob) for e in entries]
        logprobs = {
            "tokens": [_shown(entry.token) for entry in entries],
            "token_logprobs": values,
            "top_logprobs": list(map(_alternatives, entries)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}


class ChatCodec(_GenerationCodec[ChatBody]):
    body_type = ChatBody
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
            variables=body.chat_template_kwargs,
            top_logprobs=body.top_logprobs if body.logprobs else None,
            parallel_calls=body.parallel_tool_calls,
        )
        return chat, len(body.messages)

    def _choice(self, index: int, text: str, details: Details) -> dict[str, Any]:
        message: dict[str, Any] = {"content": text}
        if index not in self._begun:
            self._begun.add(index)
            message["role"] = "assistant"
        if details.reasoning:
            message["reasoning_content"] = details.reasoning
        if details.calls:
            message["content"] = text or None
            message["tool_calls"] = [
                ({"index": number} if self.is_stream else {})
                | {"id": identifier, "type": "function"}
                | {"function": {"name": name, "arguments": arguments}}
                for number, identifier, name, arguments in details.calls
            ]
        entries = [logprob_entry(entry) for entry in details.logprobs]
        return {
            "delta" if self.is_stream else "message": message,
            "logprobs": {"content": entries} if self._body.logprobs else None,
        }


def logprob_entry(entry: TokenLogprob) -> dict[str, Any]:
    def described(token: bytes, value: float) -> dict[str, Any]:
        return {"token": _shown(token), "logprob": _finite(value), "bytes": list(token)}

    top = list(itertools.starmap(described, entry.top))
    return described(entry.token, entry.logprob or 0) | {"top_logprobs": top}


def _alternatives(entry: TokenLogprob) -> dict[str, float] | None:
    """The text's own token is always among them, as on OpenAI's server."""
    if entry.logprob is None:
        return None
    found: dict[str, float] = {}
    for token, value in [*entry.top, (entry.token, entry.logprob)]:
        found.setdefault(_shown(token), _finite(value))
    return found


def _shown(token: bytes) -> str:
    """A part of a character is escaped, so that different tokens stay different."""
    return token.decode(errors="backslashreplace")


def _finite(value: float) -> float:
    return max(value, _LEAST_LOGPROB)
