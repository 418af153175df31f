"""OpenAI's completions and chat completions: JSON to prompts, and text to JSON."""

import abc
import time
from typing import Any, ClassVar

import numpy as np

from ..core.errors import InvalidRequest
from ..core.messages import COMPLETION, Chat, Completion, InferResult, Progress
from ..core.parameters import flag
from ..core.tensors import Tensors, listed
from ..pipelines.generation.parameters import REFUSED
from .codec import ModelInterface
from .openai import OpenAiCodec, read_texts_or_ids
from .rest_codec import RestBody
from .v2_rest import dumps

# The pipeline checks these, and refuses those that it lacks unless they are off.
_PARAMETERS = (
    *("max_tokens", "max_completion_tokens", "min_tokens", "stop", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", *REFUSED),
)
# These say who asks or what to keep, and never change an answer.
_IGNORED = (
    *("user", "metadata", "store", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
_COMMON_KEYS = ("stream", "stream_options", *_PARAMETERS, *_IGNORED)
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


class _GenerationCodec(OpenAiCodec):
    task = "text_generation"
    # The value of `object` in a whole reply, and in a chunk of a stream.
    _OBJECTS: ClassVar[tuple[str, str]]

    def open(self, body: bytes) -> str | None:
        name, message = super().open(body), self._message
        self.is_stream, self._created = flag(message, "stream"), int(time.time())
        options = message.get("stream_options", {})
        if not isinstance(options, dict):
            raise InvalidRequest("expected an object as 'stream_options'")
        self._streams_usage = flag(options, "include_usage")
        return name

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert result.progress
        self._model, self._progress = model.name, result.progress
        choices = [
            {
                "index": index,
                **self._content(text.decode(), result.progress),
                "logprobs": None,
                "finish_reason": reason,
            }
            for index, (text, reason) in enumerate(
                zip(
                    result.outputs["text_output"],
                    result.progress.finish_reasons,
                    strict=True,
                )
            )
            if text or reason
        ]
        return self._reply(choices, has_usage=not self.is_stream), None

    def closing_events(self) -> list[bytes]:
        usage = [self._reply([], has_usage=True)] if self._streams_usage else []
        return [*usage, b"[DONE]"]

    def _read(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        inputs, parameters = self._read_prompts(message)
        return inputs, parameters | {k: message[k] for k in _PARAMETERS if k in message}

    def _reply(self, choices: list[dict[str, Any]], has_usage: bool) -> bytes:
        prompt, made = self._progress.prompt_tokens, self._progress.completion_tokens
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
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
    def _read_prompts(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        """The task's inputs, and the parameters that tell it of this route."""

    @abc.abstractmethod
    def _content(self, text: str, progress: Progress) -> dict[str, Any]:
        """The members of a choice that hold its text."""


class CompletionsCodec(_GenerationCodec):
    _KEYS = ("prompt", *_COMMON_KEYS)
    _OBJECTS = ("text_completion", "text_completion")

    def _read_prompts(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        inputs, parameters = read_texts_or_ids(message, "prompt")
        return inputs, parameters | {COMPLETION: Completion()}

    def _content(self, text: str, progress: Progress) -> dict[str, Any]:
        return {"text": text}


class ChatCodec(_GenerationCodec):
    _KEYS = (
        "messages",
        "tool_choice",
        "parallel_tool_calls",
        "chat_template_kwargs",
        *_COMMON_KEYS,
    )
    _OBJECTS = ("chat.completion", "chat.completion.chunk")

    def _read_prompts(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        if message.get("tool_choice", "none") not in ("none", "auto"):
            raise InvalidRequest("this server does not support tools in 'tool_choice'")
        given, messages = message.get("messages"), []
        if not (isinstance(given, list) and given):
            raise InvalidRequest("expected a list of messages as 'messages'")
        for index, entry in enumerate(given):
            try:
                messages.append(_read_message(entry))
            except InvalidRequest as error:
                raise error.within(f"messages[{index}]") from None
        if not isinstance(variables := message.get("chat_template_kwargs", {}), dict):
            raise InvalidRequest("expected an object as 'chat_template_kwargs'")
        chat = Chat(messages, variables)
        return {"text_input": np.array([b""], object)}, {COMPLETION: chat}

    def _content(self, text: str, progress: Progress) -> dict[str, Any]:
        role = {"role": "assistant"} if progress.is_first else {}
        return {"delta" if self.is_stream else "message": {**role, "content": text}}


def _read_message(entry: Any) -> dict[str, str]:
    if not isinstance(entry, dict):
        raise InvalidRequest("expected an object with 'role' and 'content'")
    # A client sends our own reply back with its other members empty.
    others = entry.keys() - {"role", "content", "name"}
    if used := sorted(key for key in others if entry[key] not in (None, [], {}, "")):
        raise InvalidRequest(f"this server does not support {listed(used)}")
    role, content, name = (entry.get(key) for key in ("role", "content", "name"))
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequest(
            f"expected a role among {listed(_ROLES)}, got {role!r:.40}"
        )
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidRequest("expected a text, or parts of type 'text', as 'content'")
    if not isinstance(name, str | None):
        raise InvalidRequest("expected a text as 'name'")
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
