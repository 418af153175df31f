"""OpenAI's completions and chat completions: JSON to prompts, and text to JSON."""

import abc
import time
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import ConfigDict, Field, model_validator

from ..core.messages import InferResult, Progress
from ..core.parameters import Parameters
from ..core.requests import ChatRequest, CompletionRequest, RequestBody
from ..generation.parameters import REFUSED
from .codec import ModelInterface
from .openai import Body, OpenAiCodec, TextsOrIds
from .rest_codec import RestBody
from .v2_rest import dumps


class _StreamOptions(Parameters):
    include_usage: bool | None = None


class _GenerationBody(Body):
    # The task refuses those that it lacks, unless they are off.
    passed_on = (
        *("max_tokens", "max_completion_tokens", "min_tokens", "stop", "seed"),
        *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", *REFUSED),
        *("cache_salt", "prompt_cache_key"),
    )
    ignored = (
        *("user", "metadata", "store", "safety_identifier", "service_tier"),
        "prompt_cache_retention",
    )

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class CompletionsBody(_GenerationBody):
    prompt: TextsOrIds


class _TextPart(Parameters):
    type: Literal["text"]
    text: str


class _Message(Parameters):
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_empty(cls, given: Any) -> Any:
        """A client sends our own reply back with its other members empty."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v or k in cls.model_fields}

    def for_template(self) -> dict[str, str]:
        role, parts = self.role.replace("developer", "system"), self.content
        text = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
        return {"role": role, "content": text} | (
            {"name": self.name} if self.name else {}
        )


class ChatBody(_GenerationBody):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})


_Body = TypeVar("_Body", bound=_GenerationBody)


class _GenerationCodec(OpenAiCodec[_Body]):
    task = "text_generation"
    # The value of `object` in a whole reply, and in a chunk of a stream.
    _OBJECTS: ClassVar[tuple[str, str]]

    def open(self, data: bytes) -> str:
        name = super().open(data)
        self.is_stream, self._created = self._body.stream, int(time.time())
        return name

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert result.progress
        self._model, self._progress = model.name, result.progress
        texts, reasons = result.outputs["text_output"], result.progress.finish_reasons
        choices = [
            {"index": index, "logprobs": None, "finish_reason": reasons[index]}
            | self._content(text.decode(), result.progress)
            for index, text in enumerate(texts)
            if text or reasons[index]
        ]
        return self._reply(choices, has_usage=not self.is_stream), None

    def closing_events(self) -> list[bytes]:
        has_usage = self._body.stream_options.include_usage
        return [self._reply([], True), b"[DONE]"] if has_usage else [b"[DONE]"]

    def _reply(self, choices: list[dict[str, Any]], has_usage: bool) -> bytes:
        prompt, made = self._progress.prompt_tokens, self._progress.completion_tokens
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
    def _content(self, text: str, progress: Progress) -> dict[str, Any]:
        """The members of a choice that hold its text."""


class CompletionsCodec(_GenerationCodec[CompletionsBody]):
    body_type, _OBJECTS = CompletionsBody, ("text_completion", "text_completion")

    def _read(self) -> tuple[RequestBody, int]:
        return CompletionRequest(self._body.prompt), len(self._body.prompt)

    def _content(self, text: str, progress: Progress) -> dict[str, Any]:
        return {"text": text}


class ChatCodec(_GenerationCodec[ChatBody]):
    body_type, _OBJECTS = ChatBody, ("chat.completion", "chat.completion.chunk")

    def _read(self) -> tuple[RequestBody, int]:
        messages = [message.for_template() for message in self._body.messages]
        return ChatRequest(messages, self._body.chat_template_kwargs), len(messages)

    def _content(self, text: str, progress: Progress) -> dict[str, Any]:
        role = {"role": "assistant"} if progress.is_first else {}
        return {"delta" if self.is_stream else "message": {**role, "content": text}}
