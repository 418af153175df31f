"""OpenAI's embeddings and Cohere's rerank: JSON to a task's tensors and back."""

import abc
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from np_gzip_core.streams import to_base64

from ..core.errors import InvalidRequest, RequestError
from ..core.messages import RELEVANCE, TOKEN_IDS, InferRequest, InferResult, TokenIds
from ..core.parameters import flag
from ..core.tensors import Array, Tensors, listed
from .codec import MessageCodec, ModelInterface
from .json_body import parse_object
from .rest_codec import RestBody
from .v2_request import INLINE_BYTES
from .v2_rest import dumps

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# What a Python object for a text, or for a token id, takes beyond its content.
_BYTES_A_VALUE = 48


class OpenAiCodec(MessageCodec[RestBody]):
    """Call `open` before `decode`, as it is the body that names the model."""

    # The pipeline type that answers.
    task: ClassVar[str]
    # The keys that a request may have. Any other might be meant to change the answer.
    _KEYS: ClassVar[Collection[str]]

    def open(self, body: bytes) -> str | None:
        """Parse the body, and return the model that it names, if any."""
        given = parse_object(body)
        self._message = {
            key: value for key, value in given.items() if value is not None
        }
        self.is_small, self._size = len(body) <= INLINE_BYTES, len(body)
        if unknown := sorted(self._message.keys() - {"model", *self._KEYS}):
            raise InvalidRequest(f"this server does not support {listed(unknown)}")
        if not isinstance(model := self._message.get("model", ""), str):
            raise InvalidRequest("expected a string as 'model'")
        return model or None

    def decode(
        self, model: ModelInterface, deadline: float, inline: bool
    ) -> InferRequest:
        inputs, parameters = self._read(self._message)
        size = self._size + _BYTES_A_VALUE * sum(a.size for a in inputs.values())
        return InferRequest(self.id, inputs, parameters, False, deadline, size)

    @abc.abstractmethod
    def _read(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        """The task's inputs and parameters."""


class _NumbersCodec(OpenAiCodec):
    """For a task whose one output holds floats."""

    def encode(self, model: ModelInterface, result: InferResult) -> RestBody:
        (values,) = result.outputs.values()
        if not np.isfinite(values).all():
            raise RequestError("the model gave NaN or infinity, which JSON cannot hold")
        return dumps(self._write(model.name, values, result.tokens)), None

    @abc.abstractmethod
    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]: ...


class EmbeddingsCodec(_NumbersCodec):
    task = "text_embedding"
    _PARAMETERS = ("dimensions", "truncate", "prompt_name")
    _KEYS = ("input", "encoding_format", "user", *_PARAMETERS)

    def _read(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        self._format = message.get("encoding_format", "float")
        if self._format not in ("float", "base64"):
            raise InvalidRequest(
                f"expected float or base64 as 'encoding_format', "
                f"got {self._format!r:.40}"
            )
        parameters = {key: message[key] for key in self._PARAMETERS if key in message}
        inputs, ids = read_texts_or_ids(message, "input")
        return inputs, parameters | ids

    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]:
        is_packed = self._format == "base64"
        vectors = (to_base64(row.tobytes()) if is_packed else row for row in values)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ],
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class RerankCodec(_NumbersCodec):
    task = "rerank"
    _PARAMETERS = ("truncate", "max_tokens_per_doc")
    _KEYS = (
        "query",
        "documents",
        "top_n",
        "return_documents",
        "priority",
        *_PARAMETERS,
    )

    def _read(self, message: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        self._top_n = message.get("top_n")
        if self._top_n is not None and not (
            type(self._top_n) is int and self._top_n > 0
        ):
            raise InvalidRequest(
                f"expected a whole number from 1 up as 'top_n', got {self._top_n!r:.40}"
            )
        self._returns_documents = flag(message, "return_documents")
        documents = message.get("documents")
        if isinstance(documents, list):
            documents = [d.get("text") if isinstance(d, dict) else d for d in documents]
        inputs = {
            "query": _texts([message.get("query")], "a text as 'query'"),
            "documents": _texts(
                documents, "texts, or objects with 'text', as 'documents'"
            ),
        }
        self._documents = inputs["documents"]
        return inputs, {RELEVANCE: True} | {k: message.get(k) for k in self._PARAMETERS}

    def _write(self, model: str, values: Array, tokens: int) -> dict[str, Any]:
        results = []
        for index in np.argsort(-values, kind="stable")[: self._top_n].tolist():
            results.append({"index": index, "relevance_score": float(values[index])})
            if self._returns_documents:
                results[-1]["document"] = {"text": self._documents[index].decode()}
        return {
            "id": self.id,
            "model": model,
            "results": results,
            "usage": {"total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }


def error_message(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, kind)
    return {
        "error": {
            "message": error.as_text(),
            "type": kind,
            "param": None,
            "code": error.code or error.reason,
        }
    }


def read_texts_or_ids(
    message: dict[str, Any], key: str
) -> tuple[Tensors, dict[str, Any]]:
    """The input `text_input`, and the parameter that holds any ids in its place."""
    given, parameters = message.get(key), {}
    rows = [given] if isinstance(given, str) or _is_ids(given) else given
    if isinstance(rows, list) and rows and all(map(_is_ids, rows)):
        parameters[TOKEN_IDS], rows = TokenIds(rows), [""] * len(rows)
    expected = f"a text, texts, token ids or lists of token ids as {key!r}"
    return {"text_input": _texts(rows, expected)}, parameters


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _texts(values: Any, expected: str) -> Array:
    if not isinstance(values, list) or set(map(type, values)) != {str}:
        raise InvalidRequest(f"expected {expected}")
    return np.array([value.encode() for value in values], object)
