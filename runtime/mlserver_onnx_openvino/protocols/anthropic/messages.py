"""`/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Any, TypeVar

from ...core.errors import RequestError
from ...core.messages import InferResult, RequestBody
from ...generation.outputs import GenerationOutput
from ...tasks.requests import Tokenization, TokenizeRequest
from ..codec import RestBody, server_sent_event
from ..interface import ModelInterface
from ..json_body import dumps
from ..openai.base import OpenAiCodec
from ..openai.completions import CHAT_EXAMPLE
from .bodies import CountBody, MessagesBody
from .events import EventWriter, whole_message

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_Body = TypeVar("_Body", bound=CountBody)


class _AnthropicCodec(OpenAiCodec[_Body]):
    tasks = ("text_generation",)

    def error_body(self, error: RequestError) -> bytes:
        kind = "api_error" if error.status >= 500 else "invalid_request_error"
        cause = {
            "type": _ERROR_TYPES.get(error.status, kind),
            "message": error.as_text(),
        }
        return dumps({"type": "error", "error": cause, "request_id": self.id})

    def error_event(self, error: RequestError) -> bytes:
        return server_sent_event(self.error_body(error), "error")


class MessagesCodec(_AnthropicCodec[MessagesBody]):
    body_type = MessagesBody
    summary = "The answer to a chat, with any tool calls"
    example = {"messages": CHAT_EXAMPLE, "max_tokens": 60}

    def _own_parameters(self) -> dict[str, Any]:
        body = self._body
        parameters: dict[str, Any] = {
            "max_tokens": body.max_tokens,
            "user": body.metadata.user_id,
        }
        if answer_format := body.output_config.format:
            schema = {"schema": answer_format.definition}
            parameters["response_format"] = {
                "type": "json_schema",
                "json_schema": schema,
            }
        return parameters

    def _read(self) -> tuple[RequestBody, int]:
        self._events = EventWriter(self.id)
        chat = self._body.as_chat()
        return chat, len(chat.messages)

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert isinstance(result.reply, GenerationOutput) and result.generation
        (delta,) = result.reply.all_deltas()
        if self.is_stream:
            return b"".join(
                self._events.add(model.name, delta, result.generation)
            ), None
        return dumps(whole_message(self.id, model.name, delta, result.generation)), None


class CountTokensCodec(_AnthropicCodec[CountBody]):
    body_type = CountBody
    summary = "The number of tokens in a chat's prompt"
    example = {"messages": CHAT_EXAMPLE}

    @classmethod
    def task_keys(cls) -> frozenset[str]:  # type: ignore[override]
        return frozenset()

    def _read(self) -> tuple[RequestBody, int]:
        chat = self._body.as_chat()
        return TokenizeRequest(chat), len(chat.messages)

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert isinstance(result.reply, Tokenization)
        return dumps({"input_tokens": len(result.reply.ids)}), None
