"""vLLM's own routes: `/tokenize`, `/detokenize` and `/score`."""

import time
from typing import Any, TypeVar

from pydantic import Field

from ..core.errors import InvalidRequest
from ..core.messages import InferResult, RequestBody
from ..core.tensors import Array
from ..tasks.base import Task
from ..tasks.registry import TASKS
from ..tasks.requests import RerankRequest, Tokenization, TokenizeRequest
from .codec import RestBody
from .interface import ModelInterface
from .json_body import dumps
from .openai.base import Body, NumbersCodec, OpenAiCodec, Texts
from .openai.chat_messages import MAX_TOOLS, ChatTool, Messages, chat_request

_TASKS = tuple(name for name, task in TASKS.items() if task.tokenize != Task.tokenize)
_Body = TypeVar("_Body", bound=Body)


class TokenizeBody(Body):
    prompt: str | None = None
    # By default true for a prompt. A chat's template writes its own.
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    return_token_strs: bool = False


class _TokenizerCodec(OpenAiCodec[_Body]):
    tasks = _TASKS

    @classmethod
    def task_keys(cls) -> frozenset[str]:  # type: ignore[override]
        return frozenset()


class TokenizeCodec(_TokenizerCodec[TokenizeBody]):
    body_type = TokenizeBody
    summary = "The tokens of a text or a chat"
    example = {"prompt": "A cat sleeps."}

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        if body.prompt is not None and not (body.messages or body.tools):
            return TokenizeRequest(body.prompt, body.add_special_tokens is not False), 1
        if body.prompt is not None or not body.messages or body.add_special_tokens:
            raise InvalidRequest(
                "expected either `prompt` with any `add_special_tokens`, or `messages` "
                "with any `tools`"
            )
        functions = [t.function for t in body.tools]
        variables = body.chat_template_kwargs
        chat = chat_request(body.messages, functions, "auto", variables=variables)
        return TokenizeRequest(chat, body.add_generation_prompt), len(body.messages)

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        tokens = result.reply
        assert isinstance(tokens, Tokenization) and model.info.task
        reply = {
            "count": len(tokens.ids),
            "max_model_len": model.info.task.max_length,
            "tokens": tokens.ids,
            "token_strs": tokens.pieces if self._body.return_token_strs else None,
        }
        return dumps(reply), None


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


class DetokenizeCodec(_TokenizerCodec[DetokenizeBody]):
    body_type = DetokenizeBody
    summary = "The text of tokens"
    example = {"tokens": [3, 4]}

    def _read(self) -> tuple[RequestBody, int]:
        return TokenizeRequest(self._body.tokens), len(self._body.tokens)

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        assert isinstance(result.reply, Tokenization)
        return dumps({"prompt": result.reply.text}), None


class ScoreBody(Body):
    ignored = ("priority", "user")

    # vLLM has had both pairs of names.
    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    use_activation: bool = True


class ScoreCodec(NumbersCodec[ScoreBody]):
    tasks = ("rerank",)
    body_type = ScoreBody
    summary = "A score for each pair of texts"
    example = {"text_1": "Where do cats sleep?", "text_2": ["In the sun.", "At noon."]}

    def _read(self) -> tuple[RequestBody, int]:
        body = self._body
        queries = body.text_1 or body.queries
        documents = body.text_2 or body.documents
        is_doubled = (body.text_1 and body.queries) or (body.text_2 and body.documents)
        if not (queries and documents) or is_doubled:
            raise InvalidRequest(
                "expected either `text_1` and `text_2`, or `queries` and `documents`"
            )
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"expected one query, or one for each of the {len(documents)} "
                f"documents, got {len(queries)}"
            )
        request = RerankRequest(queries, documents, not body.use_activation)
        return request, len(queries) + len(documents)

    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "data": [
                {"index": index, "object": "score", "score": score}
                for index, score in enumerate(values.tolist())
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
